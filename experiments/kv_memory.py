"""The bytes of the KV cache, by formula and as measured, and the peak memory of prefill and of decode."""

from experiments.harness import cli, devices, specs
from experiments.harness.terminal import show_table
from experiments.measure import kv_memory
from experiments.render import gallery


def main(argv: cli.Arguments = None) -> None:
    parser = cli.Parser("kv_memory", __doc__, specs.DEFAULT_MODELS, sweeps_dtype=True)
    parser.add_sweep(kv_memory.PROFILES)
    args = parser.parse_args(argv)
    models, device = specs.parse_all(args.models), devices.pick(args.device)
    contexts, batches = kv_memory.PROFILES[args.profile]
    dtypes, out = [devices.pick_dtype(name, device) for name in args.dtype], cli.output_folder(args.out, device)
    result = kv_memory.measure(
        models, args.context or contexts, args.batch or batches, dtypes, device, args.seed, out, minutes=args.minutes
    )
    if "rows" in result.tables:
        table = result.rows[["model", "context", "batch", "dtype", "status", "kv_bytes_formula", "kv_bytes_measured"]]
        for column in ("weight", "prefill_peak", "decode_peak"):
            table = table.assign(**{f"{column} MiB": result.rows[f"{column}_bytes"].astype(float) / 2**20})
        show_table(table, f"Memory on {devices.name(device)} (peaks {result.meta['basis']['prefill_peak_bytes']})")
    gallery.write_figures(result, out)


if __name__ == "__main__":
    cli.run(main)
