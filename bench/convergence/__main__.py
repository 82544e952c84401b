import sys

from console.command_line import ending_plainly
from training.text import corpus_of

from .comparison import compare
from .plot import plot_rule
from .report import table, write_csv_files
from .settings import make_parser, plan
from .study import complete


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    try:
        runs = plan(args)
        corpus = corpus_of(args.text)
    except ValueError as error:
        parser.error(str(error))
    with ending_plainly(parser.prog, "The same command goes on from the last finished run."):
        results = complete(runs, corpus, args.output / "runs")
        compared = compare(results)
        print(table(compared))
        write_csv_files(results, compared, args.output)
        text_name = args.text.name if args.text else "optim8's docs and code"
        for rule in args.rules:
            of_rule = [comparison for comparison in compared if comparison.case.rule == rule]
            plot_rule(of_rule, text_name, args.output / f"{rule}.png")
    print(f"Wrote summary.csv, curves.csv and a plot a rule to {args.output}", file=sys.stderr)
    if args.max_gap and not all(comparison.is_within(args.max_gap) for comparison in compared):
        sys.exit(f"A run did not learn, or a loss is over {args.max_gap:g}% worse than 32-bit's")


if __name__ == "__main__":
    main()
