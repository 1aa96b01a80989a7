"""One start of a run, from its folder as it is found to its last step."""

from collections.abc import Callable
from contextlib import ExitStack, closing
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
from spmdplan.storage.run_folder import Folder
from spmdplan.storage.stored_run import open_checkpoint
from spmdplan.training.feed import Feed, placed_batches, require_masking
from spmdplan.training.identity import identity_of, require_same_run
from spmdplan.training.loop import Loop
from spmdplan.training.metrics import MetricsFile, Recorder, Sink, tensorboard, tensorboard_writer
from spmdplan.training.saver import Saver
from spmdplan.training.schedule import schedule_of
from spmdplan.training.signals import stop_requests
from spmdplan.training.start import Start


class Trainer:
    """The constructor opens and checks all that the run reads. Only `run` writes to the run's folder."""

    def __init__(self, config: Config, objective: Objective, layout: Layout, plan: PlanReport, is_fresh: bool) -> None:
        assert config.train.steps is not None
        self._config, self._steps, self._plan = config, config.train.steps, plan
        self.folder, self._is_fresh = Folder(config.out), is_fresh
        require_masking(config, layout)
        if config.train.tensorboard:
            tensorboard_writer()
        self.start = Start(config, objective, is_fresh)
        newest = 0 if is_fresh else max(self.folder.steps(), default=0)
        self._feed = feed = Feed(config, begun=open_checkpoint(self.folder, newest).about if newest else None)
        self._row, self._tokenizer = feed.rows(), feed.sources.tokenizer()
        self.summary = feed.summary()
        digest = self._tokenizer.digest if self._tokenizer else None
        self._identity = identity_of(config, self.start.fingerprint(), digest, feed.fingerprint())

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
            state = self.start.state(program, earlier)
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
            about = {"identity": self._identity, "config": config.tables(), "data": self._feed.about()}
            about |= self.start.about()
            saver = Saver(folder, table, self.start.portable(program), about, file.sync if file else lambda: None)

            batches = placed_batches(self._row, range(done, self._steps), program.abstract_batch)
            stack.enter_context(closing(batches))
            loop = Loop(step, recorder, saver, poll, table.profile_steps, folder.profile)
            with jax.disable_jit(not table.jit):
                return loop.run(state, batches, range(done + 1, self._steps + 1))
