"""The entry point, which `graphkiln --help` imports: it loads nothing until it is called."""

import typer


def atc(context: typer.Context) -> None:
    """Take the flags of GraphEngine's atc command, and compile for a CPU.

    \b
    --framework=5 --model=net.onnx --output=net  writes net.kiln
    --mode=1 --om=net.kiln --json=net.json       describes it as JSON
    --mode=3 --framework=5 --model=net.onnx      writes check_result.json
    --mode=6 --om=net.kiln                       prints what it holds
    --singleop=ops.json --output=out             one model for each operator

    `graphkiln options WORD` tells what a flag does here, and `graphkiln options ge` lists all.
    --soc_version may name a CPU target. --data, --tolerance, --metric and --verify=false are as
    in `compile`.
    """
    from graphkiln.cli.atc.modes import run

    run(context.args)
