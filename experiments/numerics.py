"""The counts and the small numerical experiments behind the course's claims."""

from experiments.harness import cli, devices
from experiments.harness.terminal import show_table
from experiments.measure import numerics
from experiments.render import gallery


def main(argv: cli.Arguments = None) -> None:
    args = cli.Parser("numerics", __doc__, None, without=("models", "dtype")).parse_args(argv)
    out = cli.output_folder(args.out, devices.pick(args.device))
    result = numerics.measure(args.seed, out)
    show_table(result.rows[result.rows["x"].isna()][["study", "variant", "value"]], "Counts and single values")
    gallery.write_figures(result, out)


if __name__ == "__main__":
    cli.run(main)
