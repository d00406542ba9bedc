"""`skerry cache`."""

from typing import Annotated

from typer import Option

from skerry.progress import note, size_text


def cache(
    clear: Annotated[
        str | None, Option(metavar="WHAT", help="Delete all, a kind such as statistics, or one entry by its name.")
    ] = None,
) -> None:
    """List or clear what Skerry keeps and can make again."""
    from skerry.api.housekeeping import cache_entries, clear_cache
    from skerry.cli.reports import show_table
    from skerry.disk_cache import cache_folder

    if clear is not None:
        freed, in_use = clear_cache(clear)
        note(f"Freed {size_text(freed)}." + "".join(f" {name} is in use, and stays." for name in in_use))
        return
    entries = cache_entries()
    note(f"{cache_folder()} holds {size_text(sum(entry.bytes for entry in entries))}.")
    show_table([(entry.kind, entry.name, size_text(entry.bytes)) for entry in entries])
