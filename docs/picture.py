"""Makes the README's picture of a report. It needs Chromium, and bnfold with its `report` extra.

python docs/picture.py
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import bnfold

DOCS = Path(__file__).resolve().parent
# Nothing but the page itself: no updates, no sync, and no profile of the user's.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


def screenshot(page, picture):
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        words = ["chromium", "--headless", "--disable-gpu", f"--user-data-dir={profile}", *OFFLINE, *as_root]
        words += ["--hide-scrollbars", "--window-size=1040,1120", f"--screenshot={picture}"]
        subprocess.run([*words, Path(page).resolve().as_uri()], capture_output=True, check=True, timeout=120)


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        model = shutil.copy(DOCS.parent / "sample_models" / "mobilenet.onnx", "mobilenet.onnx")
        bnfold.fuse(model, equalize=True, report="report.html")
        screenshot("report.html", DOCS / "report.png")


if __name__ == "__main__":
    main()
