"""What mixed precision, accumulation, checkpointing and, under torchrun, DDP and FSDP2 do to a step's memory."""

from common import LabError, costs
from experiments.harness import cli, devices, memory
from experiments.harness.terminal import show_table
from experiments.measure import train_memory
from experiments.render import gallery
from experiments.training import ranks
from experiments.training.plans import SIZES, shrunken


def main(argv: cli.Arguments = None) -> None:
    parser = cli.Parser("train_memory", __doc__, ["qwen3-0.6b"])
    parser.add_argument(
        "--size", choices=SIZES, default="medium", help="the spec's parts at this size (default: medium)"
    )
    parser.add_argument("--batch", type=cli.count, default=4, help="sequences a step on each rank")
    parser.add_argument("--context", type=cli.count, default=256)
    args = parser.parse_args(argv)
    if len(args.models) > 1 or args.batch % train_memory.ACCUMULATION or args.dtype == "float32":
        parser.error(
            f"give one model, a --batch that is a multiple of {train_memory.ACCUMULATION}, and a 16-bit --dtype"
        )
    cfg = shrunken(args.models[0], SIZES[args.size], context_length=args.context)
    with ranks.joined(args.device) as device:
        activations = cfg.n_layers * memory.working_bytes(
            cfg, args.context, args.batch, devices.DTYPES["float32"], args.context
        )
        if not memory.has_room(20 * costs.n_parameters(cfg) + activations, device):
            raise LabError(f"A plain step of {args.models[0]} doesn't fit. Lower --size, --batch or --context.")
        half = devices.dtype_name(devices.pick_dtype(args.dtype, device)).replace("float32", "bfloat16")
        out = cli.output_folder(args.out, device)
        result = train_memory.measure(args.models[0], cfg, args.batch, args.context, half, device, out)
        if ranks.rank() == 0:
            show_table(result.rows.drop(columns="cell"), "One rank's bytes: held between steps, and at a step's peak")
            gallery.write_figures(result, out)


if __name__ == "__main__":
    cli.run(main)
