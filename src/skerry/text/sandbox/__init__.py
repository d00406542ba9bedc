"""Jinja as transformers sets it up for chat templates, with limits on time and memory, since a template is untrusted.

The limits need no signals, processes or system calls, so they hold on any thread and any system:

- `metering` rewrites a template so that each step reports to a `budget`, which counts time and live memory.
- A single step cannot be stopped, so `growth` refuses beforehand one that would be too large or too slow.
- `environment` joins them to Jinja's own sandbox, which keeps a template from files and from Python's internals.
"""

from skerry.text.sandbox.environment import SandboxedTemplate

__all__ = ["SandboxedTemplate"]
