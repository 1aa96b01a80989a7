"""One start of a run, from its folder as it is found to its last step."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import jax
import numpy as np

from spmdplan.config.load import Config
from spmdplan.layout.layout import Layout
from spmdplan.model.objective import Objective
from spmdplan.report.plan_report import PlanReport
from spmdplan.report.progress import progress
from spmdplan.runtime import hosts
from spmdplan.runtime.cache import use_compilation_cache
from spmdplan.runtime.program import Program
from spmdplan.runtime.state import State
from spmdplan.storage.checkpoint import Reader
from spmdplan.storage.portable import Portable
from spmdplan.storage.pretrained import Pretrained
from spmdplan.storage.run_folder import Folder
from spmdplan.storage.stored_run import open_checkpoint
from spmdplan.training.feed import Feed, placed_batches, require_masking
from spmdplan.training.identity import identity_of, require_same_run
from spmdplan.training.loop import Loop
from spmdplan.training.metrics import MetricsFile, Recorder, Sink, tensorboard, tensorboard_writer
from spmdplan.training.recipe import schedule_of
from spmdplan.training.saver import Saver
from spmdplan.training.signals import stop_requests


def earlier_commit(config: Config) -> str | None:
    """The commit that a fine-tuning with no `model.revision` began with, if the head has moved since."""
    base = config.model.base
    if base and base.commit and not base.revision and (about := _begun_from_same_source(config)):
        commit = about["pretrained"].get("commit")
        return None if commit == base.commit else commit
    return None


def _begun_from_same_source(config: Config) -> Mapping[str, Any] | None:
    """The description of the newest checkpoint, if its run has the same `model.pretrained`."""
    folder = Folder(config.out)
    if not config.model.pretrained or not (steps := folder.steps()):
        return None
    about = open_checkpoint(folder, steps[-1]).about
    return about if about["pretrained"] and about["pretrained"]["source"] == config.model.pretrained else None


class Trainer:
    """The constructor opens and checks all that the run reads. Only `run` writes to the run's folder."""

    def __init__(self, config: Config, objective: Objective, layout: Layout, plan: PlanReport, is_fresh: bool) -> None:
        assert config.train.steps is not None
        self._config, self._steps, self._plan = config, config.train.steps, plan
        self.folder, self._is_fresh = Folder(config.out), is_fresh
        require_masking(config, layout)
        if config.train.tensorboard:
            tensorboard_writer()
        self._shapes = {path: own.shape for path, own in objective.shapes.items()}
        feed = Feed(config)
        self._row, self._tokenizer = feed.rows(), feed.sources.tokenizer()
        self.summary = " ".join(filter(None, (feed.summary(), feed.warning())))
        digest = self._tokenizer.digest if self._tokenizer else None
        self._identity = identity_of(config, self._pretrained_fingerprint(), digest, feed.fingerprint())

    @cached_property
    def _pretrained(self) -> Pretrained:
        return Pretrained(self._config.model, self._shapes)

    def _pretrained_fingerprint(self) -> str | None:
        """A resume that names the same source takes this from its checkpoint, and so need not fetch the weights."""
        if self._config.model.pretrained is None:
            return None
        about = None if self._is_fresh else _begun_from_same_source(self._config)
        if about and about["pretrained"].get("commit") == self._config.model.revision:
            return about["identity"]["model.pretrained"]
        return self._pretrained.fingerprint()

    def require_same_on_all_hosts(self) -> None:
        train = self._config.train.model_dump(exclude={"out", "tensorboard"})
        layout = {f"parallel.{key}": value for key, value in self._plan.strategy.to_dict().items()}
        shardings = {path: sharding.to_dict() for path, sharding in self._plan.shardings.items()}
        layout |= {"the mesh order": list(self._plan.mesh_order), "the shardings": shardings}
        hosts.require_same(self._identity | {f"train.{key}": value for key, value in train.items()} | layout)

    def earlier(self) -> Reader | None:
        """The checkpoint to go on from, if there is one. The first host chooses it."""
        newest_here = 0 if self._is_fresh else max(self.folder.steps(), default=0)
        newest = hosts.exchanged(newest_here)[0]
        if not newest:
            return None
        reader = hosts.together(lambda: open_checkpoint(self.folder, newest))
        require_same_run(reader.about["identity"], self._identity, self._config)
        return reader

    def run(self, program: Program, step: Callable[[State, Any], Any], earlier: Reader | None) -> State:
        config, table, folder = self._config, self._config.train, self.folder
        done, updates = (earlier.about["step"], earlier.about["updates"]) if earlier else (0, 0)
        use_compilation_cache()
        with ExitStack() as stack:
            poll = stack.enter_context(stop_requests())
            state = Portable(program).state(earlier) if earlier else self._first_state(program)
            base = config.model.base if config.model.config else None
            hosts.on_first(lambda: folder.begin(done, self._plan.to_dict(), config.text(), self._tokenizer, base))
            if table.jit:
                program.compile()

            tokens = table.global_batch * config.data.seq_len
            sinks: list[Sink] = []
            file = stack.enter_context(closing(MetricsFile(folder.metrics))) if hosts.is_first() else None
            if file:
                sinks += [file, stack.enter_context(progress(done, self._steps, tokens))]
                if table.tensorboard:
                    sinks.append(stack.enter_context(tensorboard(folder.tensorboard, done + 1)))
            recorder = Recorder(sinks, schedule_of(config.optimizer, self._steps, np), tokens, done, updates)
            origin = config.model.pretrained and {
                "source": config.model.pretrained,
                "commit": config.model.revision,
                "kept": config.model.kept,
            }
            about = {"identity": self._identity, "config": config.tables(), "pretrained": origin}
            saver = Saver(folder, table, Portable(program), about, file.sync if file else lambda: None)

            batches = placed_batches(self._row, range(done, self._steps), program.abstract_batch)
            stack.enter_context(closing(batches))
            loop = Loop(step, recorder, saver, poll, table.profile_steps, folder.profile)
            with jax.disable_jit(not table.jit):
                return loop.run(state, batches, range(done + 1, self._steps + 1))

    def _first_state(self, program: Program) -> State:
        key = jax.random.key(np.uint32(self._config.train.seed))
        if self._config.model.pretrained is not None:
            return program.init_from_weights(key, Portable(program).params(self._pretrained.sharded), {})
        with ThreadPoolExecutor(1) as pool:  # XLA compiles `init` while Python traces the step, which jit remembers
            init = pool.submit(program.init.lower(key).compile)
            if self._config.train.jit:
                program.lowered()
        return init.result()(key)
