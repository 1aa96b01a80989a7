"""The public functions that make a run, and those that use one."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from spmdplan.api import Overrides, PathLike, job_of
from spmdplan.config.cluster import attached_cluster, attached_devices, available_cluster, named_hardware
from spmdplan.config.load import Config, Source, load, naming
from spmdplan.config.schema import Export, Sampling, read_table
from spmdplan.data import megatron
from spmdplan.data.bucket import Location
from spmdplan.data.encoder import Encoder
from spmdplan.data.formats import expand, open_tokens
from spmdplan.data.given_paths import local_path, path_or_bucket
from spmdplan.data.origin import Origin
from spmdplan.data.tokenizer import BYTES, TEMPLATE, open_tokenizer
from spmdplan.errors import InputError
from spmdplan.job import Job
from spmdplan.planner.plan import Plan, layout_of, report_of, require_fit
from spmdplan.planner.saved import SavedPlan
from spmdplan.report.audit import dropped_options
from spmdplan.report.html.run import run_html
from spmdplan.report.progress import tokenizing
from spmdplan.report.units import one_line, printable
from spmdplan.runtime import accelerators, hosts, stalls
from spmdplan.runtime.cache import use_compilation_cache
from spmdplan.storage import export as exporting
from spmdplan.storage.portable import Portable
from spmdplan.storage.run_folder import Folder
from spmdplan.storage.stored_run import StoredRun
from spmdplan.training import evaluate as evaluation
from spmdplan.training import preflight
from spmdplan.training.feed import Feed, HeldOut, require_masking
from spmdplan.training.reading import Reading, as_trained
from spmdplan.training.sample import answered, continued
from spmdplan.training.sources import template_of
from spmdplan.training.start import earlier_commit
from spmdplan.training.trainer import Trainer


@dataclass(frozen=True)
class Run:
    """A finished run."""

    out: Path | str  # a string is a bucket's URL
    plan: Plan = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    _params: Callable[[], Any] = field(repr=False)

    def params(self) -> Any:
        """The trained model."""
        return self._params()

    def _repr_html_(self) -> str:
        return str(run_html(self.metrics, layout_of(self.plan).strategy, str(self.out)))


def train(config: Source, overrides: Overrides = None, *, plan: PathLike | None = None, fresh: bool = False) -> Run:
    """Plans, prints the plan, and trains, going on from the newest checkpoint in `train.out` if there is one.

    A saved `plan` is run as it is, in place of `[parallel]`. `fresh` moves an earlier run aside.
    """
    hosts.join()
    with naming(config), hosts.watching():
        loaded = _agreed_config(config, overrides, fresh)
        job = _agreed_job(loaded, plan)
        attendance = preflight.require_devices(job.mesh)
        folder, steps = Folder(loaded.out), loaded.train.steps or 0
        stalls.doing("trying the run's folder")
        with folder.locked(is_shared=loaded.train.save_every > 0):
            planned = job._objective, layout_of(job.plan), report_of(job.plan)
            trainer = hosts.together(lambda: Trainer(loaded, *planned, folder, fresh))
            trainer.require_same_on_all_hosts()
            earlier = trainer.earlier()
            if earlier and (done := earlier.about["step"]) >= steps:
                _say(f"The run in {folder.path} is finished, at step {done}. More train.steps extend it.")
                restored = partial(trainer.start.state, job._program, earlier)
                return Run(_as_given(folder.path), job.plan, folder.lines(), lambda: job.params(restored()))
            _show(job.plan)
            for line in (*attendance, *trainer.summary):
                _say(line)
            _say(f"Resuming after step {done}. Compiling." if earlier else "Compiling.")
            job._require_room()
            for line in dropped_options(job._program.dropped_options):
                _say(f"Warning: {line}.")
            state = trainer.run(job._program, job.step, earlier)
            lines = hosts.together(folder.lines)
    saved = "the checkpoints" if loaded.train.save_every else "no checkpoint"
    _say(f"{folder.path} holds the metrics, the plan and {saved}.")
    return Run(_as_given(folder.path), job.plan, lines, lambda: job.params(state))


def evaluate(run: PathLike, overrides: Overrides = None, *, step: int | None = None) -> evaluation.Evaluation:
    """The loss of a run's newest checkpoint, or that of `step`, on its held-out data."""

    def opened(step: int | None) -> tuple[StoredRun, Config]:
        stored = StoredRun(path_or_bucket(run), step)
        return stored, _config_for_this_machine(stored, overrides)

    hosts.join()
    with hosts.watching():
        hosts.require_same_software()
        stalls.doing("opening the run and its data")
        stored, config = hosts.together(lambda: opened(step))  # which asks for the devices, before any exchange
        if len(set(steps := hosts.exchanged(stored.step))) > 1:  # a live run has saved between two hosts' looks
            stored, config = hosts.together(lambda: opened(steps[0]))
        held = hosts.together(lambda: _held_out(stored, config))
        stalls.doing("evaluating")
        use_compilation_cache()
        program = job_of(config)._program
        require_masking(config, program.layout)
        params = Portable(program).params(stored.source(program.objective, overrides))
        return evaluation.evaluate(program, params, held, stored.step)


def sample(
    run: PathLike,
    prompt: str = "",
    *,
    overrides: Overrides = None,
    tokens: int = 100,
    temperature: float = 0.8,
    seed: int = 0,
    step: int | None = None,
) -> str:
    """The prompt, continued by up to `tokens` more. A temperature of 0 takes the likeliest each time.

    A run that was trained through a chat template takes the prompt as a user's message, and gives only the response.
    """
    table = read_table("sample", Sampling, {"tokens": tokens, "temperature": temperature, "seed": seed})
    stored = StoredRun(path_or_bucket(run), step)
    config = _config_for_this_machine(stored, overrides)
    if config.data.tokenizer is None:
        raise _unknown_tokenizer(stored)
    reading = Reading.of(stored.reader.about)
    tokenizer = reading.adapted(open_tokenizer(config.data.tokenizer), config.data.chat_template)
    if attached_devices(config.cluster)[0].platform == "cpu" and not overrides:  # simulated devices only slow it
        config = replace(config, cluster=config.cluster.model_copy(update={"devices": 1}))
    if config.train.precision == "fp8":  # which only the training step uses
        config = replace(config, train=config.train.model_copy(update={"precision": "bf16"}))
    job = job_of(config)
    model = job._objective.params(Portable(job._program).unpadded_params(stored.source(job._objective, overrides)))
    if "data.path" in (reading.example_keys or ()) and (template := template_of(config, tokenizer, reading)):
        return answered(model, tokenizer, template, prompt, stored.reader.about["data"]["end_ids"], config, table)
    return continued(model, tokenizer, prompt, config, table)


def export(
    run: PathLike,
    dest: PathLike,
    *,
    dtype: str = "float32",
    tokenizer: str | None = None,
    step: int | None = None,
    adapter: bool = False,
    base: PathLike | None = None,
) -> Path | str:
    """Writes a run's newest checkpoint, or that of `step`, as a Hugging Face folder. `tokenizer` replaces the run's.

    A LoRA run is merged into its base, or with `adapter` written as a PEFT folder. `base` finds a base that has moved.
    """
    table = read_table("export", Export, {"dtype": dtype})
    stored = StoredRun(path_or_bucket(run), step)
    path = path_or_bucket(dest)
    opened = stored.tokenizer() if tokenizer is None else open_tokenizer(str(tokenizer))
    opened = opened and Reading.of(stored.reader.about).adapted(opened, _saved_template(stored))
    exporting.export(stored, opened, path, table.dtype, adapter, None if base is None else str(base))
    return _as_given(path)


def tokenize(
    sources: PathLike | Sequence[PathLike], dest: PathLike, *, tokenizer: str = BYTES, text_field: str | None = None
) -> int:
    """Turns text into Megatron's `dest.bin` and `dest.idx`, and returns the number of tokens."""
    patterns = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    paths = [path for pattern in patterns for path in expand(str(pattern))]
    prefix = local_path(dest)
    prefix = prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix
    if prefix.exists():  # which is also what a forgotten DEST looks like
        raise InputError(f"{prefix} exists; the last argument must be a new prefix, such as data/corpus")
    if taken := [path for path in megatron.pair(prefix) if path.exists()]:
        raise InputError(f"{taken[0]} already exists; give another name")
    if done := [path for path in paths if open_tokens(path)]:
        raise InputError(f"{done[0]} holds token ids already")
    opened, tokens = open_tokenizer(str(tokenizer)), megatron.pair(prefix)[0]
    count = len(Encoder(opened, text_field, tokenizing).write(paths, prefix).ids)
    Origin(str(tokenizer), opened.vocabulary, tokens.stat().st_size).write(tokens)
    return count


def _as_given(place: Location) -> Path | str:
    return place if isinstance(place, Path) else str(place)


def _agreed_config(source: Source, overrides: Overrides, is_fresh: bool) -> Config:
    """The config as the run reads it, once all hosts are seen to have the same software and settings."""
    hosts.require_same_software()
    stalls.doing("reading the config and starting the devices")
    config = hosts.together(lambda: _trainable(source, overrides))
    preflight.require_same_config(config)
    stalls.end_after(config.train.stall_seconds)
    stalls.doing("looking at the data and the run's folder")
    started = config if is_fresh else hosts.together(lambda: _as_started(config, source, overrides))
    return hosts.together(lambda: as_trained(started, is_fresh))


def _agreed_job(config: Config, plan: PathLike | None) -> Job:
    """The job for the attached devices, whose plan fits and is the same on all hosts."""
    stalls.doing("planning")
    cluster, differences = hosts.together(lambda: attached_cluster(config.cluster))
    for line in differences:
        _say(f"Note: {line}.")
    least = min(hosts.exchanged(cluster.hardware.host_memory_gib), key=lambda gib: gib or 0)
    cluster = replace(cluster, hardware=cluster.hardware.model_copy(update={"host_memory_gib": least}))
    job = hosts.together(lambda: job_of(config, saved=None if plan is None else SavedPlan.read(plan), cluster=cluster))
    preflight.require_same_plan(report_of(job.plan))
    if not job.plan.fits:
        _show(job.plan)
    require_fit(job.plan)
    return job


def _trainable(source: Source, overrides: Overrides) -> Config:
    config = load(source, overrides)
    if config.train.steps is None:
        raise InputError("train.steps is required")
    hardware = named_hardware(config.cluster)
    try:
        attached_devices(config.cluster)
    finally:  # an accelerator that has not started is also why too few devices, or the wrong ones, are attached
        if hardware is None or hardware.platform != "cpu":
            accelerators.require_in_use()
    return config


def _as_started(loaded: Config, source: Source, overrides: Overrides) -> Config:
    commit = earlier_commit(loaded)
    return load(source, {**(overrides or {}), "model.revision": commit}) if commit else loaded


def _config_for_this_machine(stored: StoredRun, overrides: Overrides) -> Config:
    """A stored run's config, with the run's cluster if that is attached, and otherwise with the attached devices."""
    config = stored.config(overrides)
    if "data.chat_template" not in (overrides or {}):
        config = replace(config, data=config.data.model_copy(update={"chat_template": _saved_template(stored)}))
    if any(key.startswith("cluster") for key in overrides or {}):
        attached_devices(config.cluster)
        return config
    return replace(config, cluster=available_cluster(config.cluster))


def _saved_template(stored: StoredRun) -> str | None:
    """The run's copy of its `data.chat_template`, since the file itself may have changed or gone."""
    copy = stored.folder.tokenizer / TEMPLATE
    return str(copy) if stored.reader.about["config"]["data"].get("chat_template") and copy.is_file() else None


def _held_out(stored: StoredRun, config: Config) -> HeldOut:
    feed = Feed(config, is_trained=True, begun=stored.reader.about)
    if not (held := feed.held_out_rows()):
        raise InputError(f"{stored.folder.path} holds no data out; name some with --set data.eval_path=FILE")
    if feed.sources.has_read_text and config.data.tokenizer is None:
        raise _unknown_tokenizer(stored)
    if warning := feed.warning():
        print(one_line(warning), file=sys.stderr)
    if config.data.eval_fraction and not _has_same_split(stored, config):
        raise InputError(
            "data.path and data.eval_fraction do not give the split that the run had, so the rest may have been "
            "trained on; use --set data.eval_path=FILE"
        )
    return held


def _has_same_split(stored: StoredRun, config: Config) -> bool:
    """The fingerprint depends on how tokens are parted, cut and counted, so it is taken with the run's settings."""
    identity = stored.reader.about["identity"]
    settings = {key: identity.get(f"data.{key}") for key in ("mask_documents", "end_id", "seq_len")}
    settings |= {"train_on": identity.get("data.train_on", "responses"), "chat_template": _saved_template(stored)}
    feed = Feed(replace(config, data=config.data.model_copy(update=settings)), True, stored.reader.about)
    return feed.fingerprint() == identity["data.path"]


def _unknown_tokenizer(stored: StoredRun) -> InputError:
    return InputError(f"{stored.folder.path} was trained on token ids; name their tokenizer: --set data.tokenizer=NAME")


def _show(plan: Plan) -> None:
    if hosts.is_first():
        print(printable(f"{plan}\n"), flush=True)


def _say(line: str) -> None:
    if hosts.is_first():
        print(one_line(line), flush=True)
