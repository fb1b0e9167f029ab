"""Time to first token and time per token: against position, up the ladder, and with one part changed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

import common
import gpt2
from common import costs, fast
from experiments.catalog.changes import CHANGES
from experiments.harness import memory, timing
from experiments.harness.devices import dtype_name
from experiments.harness.random_weights import random_model, sibling
from experiments.harness.recorder import Recorder
from experiments.harness.results import Result, Row
from experiments.harness.specs import Spec
from experiments.measure import latency_plan
from experiments.measure.ceilings import Ceilings
from experiments.measure.kernels import head_sharing, like_for_like
from experiments.measure.kv_memory import kinds_of_cache, sharing_base, with_kv_heads
from experiments.measure.latency_plan import EAGER
from experiments.measure.repeats import repeats_of
from experiments.measure.step_bytes import step_bytes
from experiments.measure.step_shares import step_shares
from experiments.measure.swaps import swapped

QUICK_STUDIES = ("ceilings", "decode", "prefill", "ladder", "kv_heads", "swaps", "parts", "kernels", "sharing")
STUDIES = (*QUICK_STUDIES, "kinds")
WITH_CEILINGS = ("ceilings", "decode", "prefill", "ladder")  # the studies in which the ceilings are timed
COLUMNS = ("study", "model", "variant", "context", "batch", "status", "repeat", "seconds", "bytes", "flops", "note")
Entry = tuple[Row, timing.Trial]  # a trial, with the columns that its rows will have


@dataclass(frozen=True)
class Sweep:
    contexts: tuple[int, ...]
    batches: tuple[int, ...]
    repeats: int  # of decode; a prefill, which is long and steady, gets `prefill_repeats`
    prefill_repeats: int
    steps: int  # decode steps per repeat
    all_rungs: bool  # or only the eager ones, and the native step or CUDA graphs where they can be had
    prefill_batches: tuple[int, ...] = (1,)
    heads_batch: int = 1
    studies: tuple[str, ...] = STUDIES
    longest_repeated: float | None = None  # in FLOPs: a longer prefill is timed only once


PROFILES = {
    "quick": Sweep(
        (64, 256, 1024), (1,), repeats=5, prefill_repeats=2, steps=2, all_rungs=False, studies=QUICK_STUDIES
    ),
    "laptop": Sweep((64, 256, 1024, 2048), (1, 4, 16), repeats=7, prefill_repeats=3, steps=3, all_rungs=True),
    "full": Sweep(
        (128, 1024, 8192, 32_768),
        (1, 8, 32, 64),
        repeats=7,
        prefill_repeats=3,
        steps=16,
        all_rungs=True,
        heads_batch=32,
    ),
}


@dataclass(frozen=True)
class Cell:
    study: str
    spec: Spec | None = None
    context: int | None = None
    batch: int = 1

    def __str__(self) -> str:
        words = [self.study]
        if self.spec is not None:
            words.append(self.spec.name)
        if self.context is not None:
            words.append(f"{self.context} tokens")
        if self.batch > 1:
            words.append(f"batch {self.batch}")
        return ", ".join(words)


def measure(
    models: Sequence[Spec],
    sweep: Sweep,
    dtype: torch.dtype,
    device: torch.device,
    seed: int = 0,
    out: Path | None = None,
    *,
    reuse: bool = False,
    minutes: float | None = None,
) -> Result:
    if min(sweep.contexts) < 4:
        raise common.LabError("Timing needs a context of 4 tokens or more.")
    facts = {spec.name: spec.facts() for spec in models}
    settings = {"models": facts, **asdict(sweep), "dtype": dtype_name(dtype), "seed": seed}
    basis = {"seconds": "measured", "extra_bytes": memory.METERS[device.type], "bytes": "traced", "flops": "traced"}
    basis |= {"bandwidth": "measured", "flop_rate": "measured"}
    recorder = Recorder("latency", out, device, settings, basis, reuse=reuse, minutes=minutes)
    bench = Bench(sweep, dtype, device, seed)
    for cell in recorder.pending(_cells(models, sweep)):
        try:
            with memory.out_of_memory_as_on_cuda():
                rows = bench.run(cell)
        except torch.OutOfMemoryError:
            rows = [{"status": "out_of_memory"}]
        except common.ContextError:
            rows = [{"status": "past_context"}]
        except RuntimeError as error:  # a failed compile or kernel must not cost the other cells
            rows = [{"status": "failed", "note": str(error).strip().partition("\n")[0][:200]}]
        blank = _blank_row(cell)
        recorder.add(cell, [blank | row for row in rows])
    return recorder.finish()


def _blank_row(cell: Cell) -> Row:
    row: Row = dict.fromkeys(COLUMNS)
    row |= {"study": cell.study, "context": cell.context, "batch": cell.batch, "status": "ok"}
    if cell.spec is not None:
        row["model"] = cell.spec.name
    return row


def _cells(models: Sequence[Spec], sweep: Sweep) -> list[Cell]:
    def longest_context(spec: Spec, limit: int) -> int:
        return min(max(sweep.contexts), spec.cfg.context_length, limit)

    shared_context = min(longest_context(spec, 1024) for spec in models)  # the models' ladders are shown side by side
    heads_base = sharing_base(models)
    cells = [Cell("ceilings")]
    for spec in models:
        for batch in sweep.batches:
            cells.append(Cell("decode", spec, batch=batch))
        for context, batch in product(sweep.contexts, sweep.prefill_batches):
            cells.append(Cell("prefill", spec, context, batch))
        cells.append(Cell("ladder", spec, shared_context))
        cells.append(Cell("parts", spec, shared_context))
        if spec is heads_base:
            cells.append(Cell("kv_heads", spec, longest_context(spec, 8192), sweep.heads_batch))
    pure_gpt2s = [spec for spec in models if _has_gpt2s_parts(spec.cfg)]
    if pure_gpt2s:
        cells.append(Cell("swaps", pure_gpt2s[0], longest_context(pure_gpt2s[0], 1024)))
    cells.append(Cell("kernels"))
    cells.append(Cell("sharing", context=min(max(sweep.contexts), 32_768)))
    cells.append(Cell("kinds", heads_base))
    return [cell for cell in cells if cell.study in sweep.studies]


def _has_gpt2s_parts(cfg: common.Config) -> bool:
    return all(cfg[slot] is gpt2.GPT2_124M[slot] for slot in common.config.SLOTS)


class Bench:
    """Runs cells, with one model in memory at a time."""

    def __init__(self, sweep: Sweep, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self.sweep = sweep
        self.dtype = dtype
        self.device = device
        self.seed = seed
        self.spec: Spec | None = None
        self.built: dict[str, common.Decoder] = {}  # the models of `spec`, kept from one cell to the next
        self.ceilings: Ceilings | None = None

    def run(self, cell: Cell) -> list[Row]:
        if cell.spec != self.spec:
            self.spec = cell.spec
            self.built = {}
        if cell.study not in WITH_CEILINGS:
            self.ceilings = None  # gives their room back
        memory.release(self.device)
        sweep = self.sweep
        context = cell.context or 0
        if cell.spec and context > cell.spec.cfg.context_length:
            raise common.ContextError
        studies: dict[str, Callable[[], list[Row]]] = {
            "ceilings": lambda: self.held_ceilings().alone(sweep.repeats),
            "decode": lambda: self.decode(cell.batch),
            "prefill": lambda: self.prefill(context, cell.batch),
            "ladder": lambda: self.ladder(context),
            "kv_heads": lambda: self.kv_heads(context, cell.batch),
            "swaps": lambda: self.swaps(context),
            "parts": lambda: step_shares(self.model(), context, sweep.repeats),
            "kernels": lambda: like_for_like(self.device, self.dtype, 2 * sweep.repeats, self.compiles()),
            "sharing": lambda: head_sharing(self.device, self.dtype, context, 2 * sweep.repeats),
            "kinds": self.kinds,
        }
        return studies[cell.study]()

    def compiles(self) -> bool:
        if not self.sweep.all_rungs:
            return False
        tiny = replace(gpt2.GPT2_124M, n_layers=1, emb_dim=16, n_heads=4, head_dim=4, hidden_dim=16, vocab_size=16)
        model = fast.climb(random_model(tiny, self.device, self.dtype), [*EAGER, "compiled"])
        return "compiled" in model.rungs

    def model(self) -> common.Decoder:
        assert self.spec is not None
        if "model" not in self.built:
            self.require(costs.n_parameters(self.spec.cfg) * self.dtype.itemsize)
            self.built["model"] = self.spec.build(self.device, self.dtype, self.seed)
        return self.built["model"]

    def fast_model(self) -> common.Decoder:
        if "fast" not in self.built:
            self.built["fast"] = fast.climb(self.model(), latency_plan.fast_rungs(self.device, self.sweep.all_rungs))
        return self.built["fast"]

    def accelerates(self) -> bool:
        """An eager step is bound by overhead, so even the quick profile replaces it where it can."""
        if self.sweep.all_rungs:
            return True
        return bool({"native_step", "cuda_graphs"}.intersection(getattr(self.fast_model(), "rungs", ())))

    def held_ceilings(self, spare_bytes: float = 0) -> Ceilings:
        if self.ceilings is None:
            self.ceilings = Ceilings(self.device, self.dtype, spare_bytes)
        return self.ceilings

    def require(self, nbytes: float) -> None:
        if not memory.has_room(nbytes, self.device):
            raise torch.OutOfMemoryError

    def decode(self, batch: int) -> list[Row]:
        model = self.model()
        paths = {"eager": model}
        if self.accelerates():
            paths["fast"] = self.fast_model()
        rows: list[Row] = []
        entries = []
        for context in self.sweep.contexts:
            status = self.decode_status(model.cfg, context, batch)
            if status == "ok":
                entries += self.entries(paths, context, batch, share_cache=True)
            else:
                rows += [{"variant": name, "context": context, "status": status} for name in paths]
        return rows + self.time_with_ceilings(entries, self.sweep.repeats)

    def decode_status(self, cfg: common.Config, context: int, batch: int) -> str:
        if context > cfg.context_length:
            return "past_context"
        needed = memory.working_bytes(cfg, context, batch, self.dtype, chunk=1)
        if not memory.has_room(1.1 * needed, self.device):
            return "out_of_memory"
        return "ok"

    def prefill(self, context: int, batch: int) -> list[Row]:
        model = self.model()
        needed = memory.working_bytes(model.cfg, context, batch, self.dtype, chunk=context)
        self.require(needed)
        warm_up_context = 4 if self.device.type == "cpu" else context  # on a CPU, a short pass is enough
        work = {
            "bytes": step_bytes(model, context, batch),
            "flops": batch * costs.forward_flops(model.cfg, context - 1),
        }
        entries: list[Entry] = []
        for name, use_cache in {"prefill": True, "no_cache": False}.items():
            warm_up = timing.first_token_trial(model, warm_up_context, batch, use_cache)
            warm_up()
            entries.append(({"variant": name, **work}, timing.first_token_trial(model, context, batch, use_cache)))
        repeats = self.sweep.prefill_repeats
        if self.sweep.longest_repeated and work["flops"] > self.sweep.longest_repeated:
            repeats = 1
        return self.time_with_ceilings(entries, repeats, warm_up=False, spare_bytes=needed)

    def ladder(self, context: int) -> list[Row]:
        model = self.model()
        ladder = latency_plan.ladder_rungs(self.device, self.sweep.all_rungs)
        needed = len(ladder) * costs.kv_bytes(model.cfg, context, 1, self.dtype)
        if self.sweep.all_rungs:
            needed += 3 * costs.n_parameters(model.cfg)  # each lossy rung copies the weights, in a byte or less
        self.require(needed)
        rows: list[Row] = []
        paths = {}
        for name, rungs in ladder.items():
            climbed = fast.climb(model, rungs)
            if name in climbed.skipped:
                rows.append({"variant": name, "status": "skipped", "note": climbed.skipped[name]})
            else:
                paths[name] = climbed
        return rows + self.time_with_ceilings(self.entries(paths, context, batch=1), self.sweep.repeats)

    def kv_heads(self, context: int, batch: int) -> list[Row]:
        model = self.model()
        accelerates = self.accelerates()
        twins = {
            heads: sibling(model, with_kv_heads(model.cfg, heads)) for heads in latency_plan.head_counts(model.cfg)
        }
        batch = latency_plan.heads_batch(model.cfg, context, batch, self.dtype, self.device)
        entries = []
        for heads, twin in twins.items():
            paths: dict[str, common.Decoder] = {"copied": fast.climb(twin, ["static_cache"]), "grouped": twin}
            if accelerates:
                paths["fast"] = self.without_compiling(twin)
            if accelerates and self.device.type == "cuda":  # in an eager step, the overhead would hide the copy too
                paths["fast_copied"] = fast.climb(twin, ["static_cache", "cuda_graphs"])
            entries += self.entries(paths, context, batch, share_cache=True, kv_heads=heads)
        return self.time(entries, self.sweep.repeats)

    def without_compiling(self, model: common.Decoder) -> fast.FastDecoder:
        return fast.climb(model, latency_plan.without_compiling(self.device))

    def swaps(self, context: int) -> list[Row]:
        """One change at a time on GPT-2's shape."""
        model = self.model()
        twins = {"GPT-2": model}
        for change in CHANGES:
            twins[change.name] = sibling(model, swapped(model.cfg, change))
        if self.accelerates():
            twins = {name: self.without_compiling(twin) for name, twin in twins.items()}
        entries = self.entries(twins, context, batch=1)
        for row, _ in entries:
            cfg = twins[row["variant"]].cfg
            row |= {"parameters": costs.n_parameters(cfg), "kv_heads": costs.kv_heads(cfg)}
        return self.time(entries, 3 * self.sweep.repeats)  # the differences are small

    def kinds(self) -> list[Row]:
        """One shape with each kind of cache, also far past the other studies' contexts, where the kinds part ways."""
        model = self.model()
        contexts = [*self.sweep.contexts, 4 * max(self.sweep.contexts)]
        rows: list[Row] = []
        twins = {}
        for kind in kinds_of_cache(model.cfg):
            cfg = model.cfg.with_parts(attention=kind.cfg.attention)
            self.require(costs.parameter_counts(cfg)["attention"] * self.dtype.itemsize)  # it borrows the rest
            twins[kind.name] = self.without_compiling(sibling(model, cfg))
        entries = []
        for context, (name, twin) in product(contexts, twins.items()):
            status = self.decode_status(twin.cfg, context, batch=1)
            if status == "ok":
                entries += self.entries({name: twin}, context, batch=1)
            else:
                rows.append({"variant": name, "context": context, "status": status})
        return rows + self.time(entries, self.sweep.repeats)

    def entries(
        self, paths: Mapping[str, common.Decoder], context: int, batch: int, share_cache: bool = False, **columns: Any
    ) -> list[Entry]:
        """A decode trial for each path, on a cache that is filled to `context`."""
        entries: list[Entry] = []
        timer = None
        for name, model in paths.items():
            if timer is None or not share_cache:
                timer = timing.DecodeTimer(model, context, batch, self.sweep.steps)
            row = {
                "variant": name,
                "context": context,
                "batch": batch,
                "bytes": step_bytes(model, context, batch),
                "flops": batch * costs.forward_flops(model.cfg, 1, context - 1),
                "note": " ".join(getattr(model, "rungs", EAGER)),
                "setup_seconds": getattr(model, "setup_seconds", 0.0),
                **columns,
            }
            entries.append((row, partial(timer.seconds_per_step, model)))
        return entries

    def time(
        self, entries: Sequence[Entry], repeats: int, warm_up: bool = True, ceilings: Ceilings | None = None
    ) -> list[Row]:
        trials: dict[int | str, timing.Trial] = {index: trial for index, (_, trial) in enumerate(entries)}
        if ceilings:
            trials.update(ceilings.trials.items())
        times = timing.interleave(trials, repeats, warm_up)
        rounds = ceilings.by_round(times) if ceilings else [{}] * repeats
        rows = []
        for index, (columns, _) in enumerate(entries):
            rows += [row | rounds[row["repeat"]] for row in repeats_of(times[index], **columns)]
        return rows

    def time_with_ceilings(
        self, entries: Sequence[Entry], repeats: int, warm_up: bool = True, spare_bytes: float = 0
    ) -> list[Row]:
        """A machine's speed drifts, so a ceiling bounds only the work that it took turns with."""
        if not entries:
            return []
        try:
            ceilings = self.held_ceilings(spare_bytes)
        except torch.OutOfMemoryError:
            ceilings = None  # the work comes first, and the figure says that its ceilings were timed apart
        return self.time(entries, repeats, warm_up, ceilings)
