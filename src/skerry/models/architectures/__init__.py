"""One file for each architecture, each of which names it `ARCHITECTURE`."""
