"""The commands and the Python examples in the manual."""

import re
import shlex

from harness import ROOT


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    blocks = [block for block in blocks if not block.startswith("#!")]  # the batch script is in test_slurm.py
    return [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines()]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def command(name, text):
    """The flags of the one `python SCRIPT` command on that page that has the text."""
    (words,) = [words for words in commands(f"docs/{name}.md") if text in " ".join(words)]
    return shlex.join(words[2:])


def example(name, text):
    (code,) = [code for code in examples(f"docs/{name}.md") if text in code]
    return code
