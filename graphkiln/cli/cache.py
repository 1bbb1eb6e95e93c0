"""`graphkiln cache`: looking after the store."""

import math
from typing import Annotated

import typer

from graphkiln.cli.arguments import Json, amount
from graphkiln.cli.output import out, print_json, print_note
from graphkiln.store import open_store, upkeep
from graphkiln.tasks.units import parse_bytes, parse_seconds, show_bytes

app = typer.Typer(help="Measure, shrink and check the store.")


@app.command()
def stats(as_json: Json = False) -> None:
    """Show what the store holds."""
    store = open_store()
    usage = upkeep.measure(store)
    if as_json:
        return print_json({"store": store.shown, **vars(usage)})
    return out.print(
        f"{store.shown} holds {show_bytes(usage.bytes)} in {usage.objects} objects, with "
        f"{usage.cache_entries} cache entries. Channels and batches use "
        f"{show_bytes(usage.pinned_bytes)}.",
        soft_wrap=True,
    )


@app.command()
def gc(
    max_size: Annotated[str, typer.Option(help="The size to shrink to, such as 20GB.")],
    min_age: Annotated[str, typer.Option(help="Spare whatever was used this recently.")] = "10m",
    keep_batches: Annotated[
        str | None,
        typer.Option(help="Spare a batch for this long after its end. Default: as its records."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Remove the least recently used objects, sparing those of channels and batches."""
    limit = amount(parse_bytes, max_size, "--max-size", least=0)
    age = amount(parse_seconds, min_age, "--min-age", least=0)
    kept = math.inf
    if keep_batches is not None:
        kept = amount(parse_seconds, keep_batches, "--keep-batches", least=0)
    done = upkeep.collect(open_store(), limit, age, kept)
    if done.kept_bytes > limit:
        print_note(
            f"The store is still over {max_size}: channels and batches use "
            f"{show_bytes(done.pinned_bytes)} (see --keep-batches), and "
            f"{show_bytes(done.recent_bytes)} more is in use or was used in the last {min_age} "
            "(see --min-age)."
        )
    if as_json:
        return print_json(vars(done))
    removed = f"{done.removed_objects} objects, {show_bytes(done.removed_bytes)}"
    return out.print(f"Removed {removed}. The store holds {show_bytes(done.kept_bytes)}.")


@app.command()
def verify(as_json: Json = False) -> None:
    """Hash every object, and remove the damaged ones so that they are built again."""
    damaged = upkeep.remove_damaged(open_store())
    if as_json:
        print_json({"damaged": damaged})
    else:
        out.print(f"Damaged objects removed: {len(damaged)}." if damaged else "All is sound.")
    if damaged:
        print_note("What may have been built from them is forgotten. Compile or submit it again.")
    raise typer.Exit(1 if damaged else 0)
