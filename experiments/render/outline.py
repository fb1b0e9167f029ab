"""The report's story: its sections, their figures, the result that each is drawn from, and the code it concerns."""

from collections.abc import Callable
from dataclasses import dataclass

from experiments.harness.results import Result
from experiments.render.exhibits import devices, memory, parts, speed, structure, text, training
from experiments.render.pen import Drawing, Pen


@dataclass(frozen=True)
class Exhibit:
    draw: Callable[[Result, Pen], Drawing | None]
    result: str
    basis: str  # a key in the [basis] table of the text
    code: str | None = None  # FILE:name, as excerpts.py reads it

    @property
    def name(self) -> str:
        return self.draw.__name__


SECTIONS: dict[str, tuple[Exhibit, ...]] = {
    "changes": (Exhibit(structure.architecture, "kv_memory", "config", "common/decoder.py:Block"),),
    "parameters": (Exhibit(structure.parameters, "kv_memory", "formula", "qwen3/model.py:SwiGLU"),),
    "cache": (
        Exhibit(memory.kv_context, "kv_memory", "both", "common/cache.py:LayerCache"),
        Exhibit(memory.kv_waterfall, "kv_memory", "formula", "common/costs.py:kv_bytes"),
    ),
    "memory": (
        Exhibit(memory.peak_memory, "kv_memory", "meter", "common/generation.py:prefill"),
        Exhibit(memory.train_memory, "train_memory", "meter", "experiments/training/trainer.py:Trainer.train_step"),
    ),
    "phases": (
        Exhibit(speed.prefill_decode, "latency", "timed", "common/generation.py:stream"),
        Exhibit(speed.step_time, "latency", "timed", "common/cache.py:StaticLayerCache.append"),
        Exhibit(speed.roofline, "latency", "timed", "common/costs.py:forward_flops"),
        Exhibit(speed.step_shares, "latency", "timed", "common/decoder.py:Decoder.run"),
        Exhibit(speed.batching, "latency", "timed"),
        Exhibit(speed.ladder, "latency", "timed", "common/fast/ladder.py:accelerate"),
        Exhibit(text.lossy, "evaluate", "measured", "common/fast/int8.py:quantise"),
        Exhibit(speed.peers, "peers", "timed"),
    ),
    "gqa": (
        Exhibit(parts.kv_heads, "latency", "timed", "common/attention.py:grouped_attention"),
        Exhibit(parts.sharing, "latency", "timed", "qwen3/model.py:GroupedQueryAttention.share_heads"),
        Exhibit(parts.swaps, "latency", "timed", "qwen3/model.py:GroupedQueryAttention.forward"),
        Exhibit(parts.kernels, "latency", "timed", "gpt2/model.py:LayerNorm.forward"),
    ),
    "loss": (
        Exhibit(training.forest, "ablation", "trained", "experiments/training/statistics.py:compare"),
        Exhibit(training.curves, "ablation", "trained"),
        Exhibit(training.length, "study_length", "trained", "gpt2/model.py:LearnedPositions"),
        Exhibit(training.qknorm, "study_qknorm", "trained", "common/attention.py:textbook_attention"),
        Exhibit(training.kv_quality, "study_kv_heads", "trained", "qwen3/model.py:GroupedQueryAttention.__init__"),
    ),
    "tokenizers": (Exhibit(text.tokenizers, "evaluate", "measured", "experiments/measure/perplexity.py:score"),),
    "claims": (
        Exhibit(parts.norm_error, "numerics", "measured", "qwen3/model.py:RMSNorm"),
        Exhibit(parts.wavelengths, "numerics", "formula", "qwen3/model.py:RoPE"),
    ),
    "devices": (Exhibit(devices.devices, "devices", "folders"),),
}
EXHIBITS = (
    *(exhibit for section in SECTIONS.values() for exhibit in section),
    Exhibit(training.train_curve, "train", "measured"),
)
COMMANDS = {  # what makes each result that the report reads
    "kv_memory": "kv_memory",
    "latency": "latency",
    "numerics": "numerics",
    "train_memory": "train_memory",
    "peers": "peers",
    "evaluate": "evaluate --data english.txt chinese.txt --max-windows 16 --lossy",
    "ablation": "ablation --profile laptop",
    **{f"study_{name}": f"ablation --profile laptop --study {name}" for name in ("length", "qknorm", "kv_heads")},
}
