"""`graphkiln options`."""

from dataclasses import asdict
from typing import Annotated

import typer

from graphkiln.cli.arguments import Json
from graphkiln.cli.output import out, print_json, table


def options(
    words: Annotated[
        list[str] | None,
        typer.Argument(help="Search for these. `ge` lists all GraphEngine's keys."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List and search the options, GraphEngine's keys and ATC's flags among them."""
    from graphkiln.atc.listing import ge_rows, plain_rows

    def wanted(row: object) -> bool:
        text = " ".join(map(str, vars(row).values())).lower()
        return all(word.lower() in text for word in words or () if word != "ge")

    plain = [] if "ge" in (words or ()) else list(filter(wanted, plain_rows()))
    keys = list(filter(wanted, ge_rows()))
    if as_json:
        print_json({"options": list(map(asdict, plain)), "ge": list(map(asdict, keys))})
        return
    if plain:
        listing = table("option", "default", "meaning")
        for option in plain:
            choices = f" One of: {option.values}." if option.values else ""
            listing.add_row(option.name, option.default, option.meaning + choices)
        out.print(listing)
    if keys:
        out.print("GraphEngine's keys, with their scopes and ATC's flags:\n", style="bold")
    for key in keys:
        out.print(f"  {key.key}  ({', '.join(key.scopes)})  {key.flag}".rstrip(), style="cyan")
        values = f" Values: {key.values}." if key.values else ""
        out.print(f"      {key.meaning}{values}", soft_wrap=True)
    if not plain and not keys:
        out.print("No option matches.")
