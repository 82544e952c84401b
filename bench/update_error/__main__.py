import argparse
import csv
import sys
from pathlib import Path

import torch

from console.command_line import ROOT, ending_plainly, parser_for, positive
from training.text import add_text_option, corpus_of

from . import __doc__ as description
from .contenders import CONTENDERS, EXACT, PEERS, RULES
from .measure import WORKLOADS, Plan, Result, measure
from .report import report
from .tally import Errors


def _make_parser() -> argparse.ArgumentParser:
    parser = parser_for("scripts/update-error", description)
    add, count = parser.add_argument, positive(int)
    add_text_option(parser)
    for option, names, default in (
        ("--workloads", WORKLOADS, "all"),
        ("--rules", RULES, "all"),
        ("--optimizers", CONTENDERS, f"all that have the rule, but {EXACT}"),
    ):
        choices = f"any of {', '.join(names)} (default: {default})"
        add(option, nargs="+", choices=names, metavar="NAME", help=choices)
    add("--seeds", type=count, default=3, metavar="N", help="how many (default: %(default)s)")
    add("--steps", type=count, default=1000, metavar="N", help="of a run (default: %(default)s)")
    output = ROOT / "build" / "update-error.csv"
    add("--csv", type=Path, default=output, metavar="FILE", help="default: build/update-error.csv")
    return parser


def make_plan(rules: list[str] | None, optimizers: list[str] | None) -> Plan:
    """Raises a ValueError for a rule or an optimizer that was asked for and would not run."""
    contenders = optimizers or [each for each in CONTENDERS if each != EXACT]
    plan = {
        rule: [each for each in contenders if RULES[rule].in_peers or each not in PEERS]
        for rule in rules or RULES
    }
    unused = [rule for rule in rules or () if not plan[rule]]
    unused += [each for each in optimizers or () if not any(each in row for row in plan.values())]
    if unused:
        shared = " and ".join(name for name, rule in RULES.items() if rule.in_peers)
        raise ValueError(f"nothing to measure for {unused[0]}: the peers run only {shared}")
    return {rule: row for rule, row in plan.items() if row}


def _write_csv(results: list[Result], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(Result._fields[:-1] + Errors._fields)
        writer.writerows(each[:-1] + each.errors for each in results)


def main() -> None:
    parser = _make_parser()
    args = parser.parse_args()
    torch.set_num_threads(1)  # so that the gradients do not depend on the number of cores
    with ending_plainly(parser.prog, f"If any runs had finished, {args.csv} has them."):
        plan = make_plan(args.rules, args.optimizers)
        corpus = corpus_of(args.text)
        workloads = list(dict.fromkeys(args.workloads or WORKLOADS))
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        args.csv.open("a").close()  # fails now if it is going to, and keeps the last results
        if args.text and args.csv.samefile(args.text):
            raise ValueError(f"--csv would overwrite the text in '{args.text}'")
        results = []
        for of_one_run in measure(plan, corpus, workloads, args.seeds, args.steps):
            results += of_one_run
            _write_csv(results, args.csv)
        print(report(results))
    print(f"Wrote each seed's figures to {args.csv}", file=sys.stderr)


if __name__ == "__main__":
    main()
