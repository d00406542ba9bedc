"""A folder in which one page's commands run as they are written, on a tiny model."""

import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from tests.processes import environment, run, started

# A folder by a hub id's name is taken in place of the hub's, so nothing is downloaded.
FOLDERS = (
    "MODEL",
    "REFERENCE",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
TEXT = "A skerry is a rocky islet, too small for anyone to live on. The sea hides many at high tide.\n" * 12
USUAL_PORT = "8000"
BRIEFLY = " --calibration-tokens 600"


class Workbench(ExitStack):
    def __init__(self, page, place, stand_ins):
        super().__init__()
        self.place, self.port = place, None  # until a server has chosen one
        self.settings = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": f"{environment()['PYTHONPATH']}{os.pathsep}{place}",
            "SKERRY_API_KEY": "",
            "HF_HUB_OFFLINE": "1",
            "no_proxy": "*",
        }
        folder, file = stand_ins
        for name in FOLDERS:
            self._path(name).symlink_to(folder)
        for name, content in page.files.items():
            self._path(name).write_text(content, "utf-8")
        for name in _inputs("\n".join([*page.commands, page.program])) - page.files.keys():
            if name.endswith(".gguf"):
                self._path(name).symlink_to(file)
            else:
                self._path(name).write_text(TEXT, "utf-8")

    def shell(self, command):
        if command.startswith("skerry serve"):
            self._serve(command)
        else:
            self._run("bash", "-eo", "pipefail", "-c", command + BRIEFLY * command.startswith("skerry quantize"))

    def python(self, program):
        self._run(sys.executable, "-c", program)

    def _run(self, program, *arguments):
        """A chat gets one line from its user."""
        arguments = [argument.replace(f":{USUAL_PORT}", f":{self.port}") for argument in arguments]
        run(program, *arguments, cwd=self.place, env=self.settings, input="Hello\n")

    def _serve(self, command):
        """The server stays up for the rest of the page, in place of any earlier one."""
        self.close()
        shell = started("-c", f"exec {command} --port 0", program="bash", cwd=self.place, env=self.settings)
        server = self.enter_context(shell)
        announcement = next((line for line in server.stderr if line.startswith("Serving")), None)
        assert announcement, command
        self.port = urlsplit(announcement.split()[-1]).port

    def _path(self, name):
        (self.place / name).parent.mkdir(parents=True, exist_ok=True)
        return self.place / name


def _inputs(code):
    """The GGUF and text files that are read before anything writes them."""
    written = {}
    for output, name in re.findall(r"(-o |quantize\([^,]*, \")?\b(\w[\w.-]*\.(?:gguf|txt))\b", code):
        written.setdefault(name, bool(output))
    return {name for name in written if not written[name]}
