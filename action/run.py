"""The step of action.yml: install bnfold from this checkout, run it, and hand its results to the job."""

import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
COMMANDS = ("fuse", "inspect", "verify", "compare", "quantize")


class StepError(Exception):
    pass


def arguments(summary: Path) -> list[str]:
    command, report = os.environ["BNFOLD_COMMAND"], os.environ["BNFOLD_REPORT"]
    if command not in COMMANDS:
        raise StepError(f"the action's command is not known; choose one of {', '.join(COMMANDS)}")
    try:
        flags = shlex.split(os.environ["BNFOLD_FLAGS"])
    except ValueError:
        raise StepError("the action's flags have a quote that is not closed; close it") from None
    models = [line.strip() for line in os.environ["BNFOLD_MODELS"].splitlines() if line.strip()]
    reports = [f"--report={path}" for path in (summary, report) if path]
    return [command, "--json", *reports, *flags, "--", *models]


def installed(folder: Path) -> Path:
    """The Python of an environment with bnfold, which a second use of the action in the job finds again."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    requirement = f"{CHECKOUT}[report]" if os.environ["BNFOLD_REPORT"] else str(CHECKOUT)
    if subprocess.run([python, "-I", "-m", "pip", "install", "-q", requirement]).returncode:
        raise StepError(
            "pip could not install bnfold; see the log, and check that the action's python is 3.11 or later"
        )
    return python


def append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text)


def main() -> int:
    temporary = Path(os.environ.get("RUNNER_TEMP") or tempfile.mkdtemp())
    results = Path(tempfile.mkdtemp(prefix="bnfold-", dir=temporary))
    summary, document = results / "summary.md", results / "result.json"
    # A name from a model could otherwise pass for a command to the runner.
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        words = arguments(summary)
        ran = subprocess.run([installed(temporary / "bnfold"), "-I", "-m", "bnfold", *words], capture_output=True)
        # On one stream with the two markers, so that it stays between them.
        sys.stdout.buffer.write(ran.stderr)
        if not (summary.exists() and ran.stdout.startswith(b"{")):
            raise StepError("bnfold ended without a result; see the log")
        document.write_bytes(ran.stdout)
        code = ran.returncode
    except StepError as error:
        summary.write_text(f"## bnfold: error\n\n**Verdict:** {error}.\n", encoding="utf-8")
        document.write_text(json.dumps({"schema": 1, "status": "error", "message": str(error)}), encoding="utf-8")
        code = 2
    sys.stdout.buffer.write(summary.read_bytes())
    print(f"::{token}::", flush=True)
    append("GITHUB_STEP_SUMMARY", summary.read_text(encoding="utf-8"))
    append("GITHUB_OUTPUT", f"status={json.loads(document.read_bytes())['status']}\njson={document}\n")
    return code


if __name__ == "__main__":
    sys.exit(main())
