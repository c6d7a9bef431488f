"""The step of action.yml: install bnfold from this checkout, run it, and hand its results to the job."""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
COMMANDS = ("fuse", "inspect", "verify", "compare", "quantize")
# Each has an extra of its own name.
TARGETS_WITH_EXTRAS = ("openvino", "qnn", "tensorrt")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StepError(Exception):
    pass


def split(flags: str) -> list[str]:
    """Splits as a POSIX shell does, except that on Windows a backslash belongs to a path and escapes nothing."""
    lexer = shlex.shlex(flags, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape = ""
    try:
        return list(lexer)
    except ValueError:
        raise StepError("the action's flags have a quote that is not closed; close it") from None


def arguments(summary: Path) -> list[str]:
    command, report = os.environ["BNFOLD_COMMAND"], os.environ["BNFOLD_REPORT"]
    if command not in COMMANDS:
        raise StepError(f"the action's command is not known; choose one of {', '.join(COMMANDS)}")
    flags = split(os.environ["BNFOLD_FLAGS"])
    models = [line.strip() for line in os.environ["BNFOLD_MODELS"].splitlines() if line.strip()]
    reports = [f"--report={path}" for path in (summary, report) if path]
    return [command, "--json", *reports, *flags, "--", *models]


def extras_for(words: list[str]) -> list[str]:
    """The extras that a command line needs: its target's, and the one for an HTML report."""
    flags = words[: words.index("--")]
    joined = [f"{flag}={flags[at + 1]}" for at, flag in enumerate(flags[:-1]) if flag in ("--report", "--target")]
    given = [word.lower() for word in (*flags, *joined)]
    extras = [target for target in TARGETS_WITH_EXTRAS if f"--target={target}" in given]
    has_html = any(word.startswith("--report=") and word.endswith(".html") for word in given)
    return [*extras, "report"] if has_html else extras


def run(words: list[str | Path], capture: int | None = None) -> "subprocess.CompletedProcess[bytes]":
    """The runner cancels a step by signalling this process alone, so pass that on, and wait for the clean-up."""
    with subprocess.Popen(words, stdout=capture, stderr=capture) as process:
        try:
            output = process.communicate()
        except KeyboardInterrupt:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            process.terminate()
            output = process.communicate()
            if not output[0]:
                raise
    return subprocess.CompletedProcess(words, process.returncode, *output)


def installed(folder: Path, extras: list[str]) -> Path:
    """The Python of an environment with bnfold, which a second use of the action in the job finds again."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        # A copy of a relocatable Python can't find its library. Windows allows links only with a privilege.
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    requirement = f"{CHECKOUT}[{','.join(extras)}]" if extras else str(CHECKOUT)
    if run([python, "-I", "-m", "pip", "install", "-q", requirement]).returncode:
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
        for number in STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        words = arguments(summary)
        python = installed(temporary / "bnfold", extras_for(words))
        ran = run([python, "-I", "-m", "bnfold", *words], subprocess.PIPE)
        # On one stream with the two markers, so that it stays between them.
        sys.stdout.buffer.write(ran.stderr)
        if not (summary.exists() and ran.stdout.startswith(b"{")):
            raise StepError("bnfold ended without a result; see the log")
        document.write_bytes(ran.stdout)
        code = ran.returncode
    except (StepError, KeyboardInterrupt) as error:
        status, message, code = (
            ("error", str(error), 2) if isinstance(error, StepError) else ("interrupted", "interrupted", 130)
        )
        summary.write_text(f"## bnfold: {status}\n\n**Verdict:** {message}.\n", encoding="utf-8")
        document.write_text(json.dumps({"schema": 1, "status": status, "message": message}), encoding="utf-8")
    sys.stdout.buffer.write(summary.read_bytes())
    print(f"::{token}::", flush=True)
    append("GITHUB_STEP_SUMMARY", summary.read_text(encoding="utf-8"))
    append("GITHUB_OUTPUT", f"status={json.loads(document.read_bytes())['status']}\njson={document}\n")
    return code


if __name__ == "__main__":
    sys.exit(main())
