"""Read a page of the manual: its blocks, the output that it shows, and its links.

A `text` block that follows a `sh` or `python` block, with at most one short sentence between
them, is that block's output. A comment on the line before a block changes how it is run:

    <!-- test: file train.py -->    write the block to that file
    <!-- test: exit 1 -->           expect that exit status
    <!-- test: service -->          start a service on a free port in the block's place
    <!-- test: skip, REASON -->     do not run the block

A comment that opens with `<!-- test: setup` holds a shell script that the reader does not see.
"""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass, replace
from urllib.parse import unquote

from gradcost.system.processor import cpu_name

_PART = re.compile(
    r"^ *(?P<fence>`{3,})(?P<language>\w*)[^\n`]*\n(?P<code>.*?)^ *(?P=fence) *$"
    r"|^ *<!--\s*test:\s*(?P<directive>.*?)\s*-->",
    re.MULTILINE | re.DOTALL,
)
_DIRECTIVE = re.compile(r"(file) (\S+)|(exit) (\d+)|(service)()|(skip), (\S.*)", re.DOTALL)
_RUN = ("sh", "python")
# A block that is marked so would silently not be run.
_MISSPELLED = ("bash", "shell", "console", "py", "python3", "pycon")
_SHORT_SENTENCE = 160


class PageError(AssertionError):
    """The page is malformed, or does not do what it shows."""


@dataclass(frozen=True, kw_only=True)
class Block:
    line: int
    language: str
    code: str
    # run, file, exit, service, skip or show.
    action: str = "run"
    argument: str = ""
    output: str | None = None


def blocks_of(page):
    blocks, directive, end, takes_output = [], None, 0, False
    for part in _PART.finditer(page):
        line, between = page.count("\n", 0, part.start()) + 1, page[end : part.start()]
        end = part.end()
        if directive and (between.strip() or not part["fence"]):
            break
        if not part["fence"]:
            first, _, script = part["directive"].partition("\n")
            if first.strip() == "setup":
                blocks.append(Block(line=line, language="sh", code=textwrap.dedent(script)))
            else:
                directive = _directive(part["directive"], line)
            takes_output = False
            continue
        block = _block(part, line, directive)
        if takes_output and block.language == "text" and _is_short(between):
            blocks[-1] = replace(blocks[-1], output=block.code)
        else:
            blocks.append(block)
        directive, takes_output = None, block.language in _RUN and block.action != "file"
    if directive:
        raise PageError(f"The directive `{directive[0]}` must stand directly before a block.")
    return blocks


def _directive(text, line):
    if not (match := _DIRECTIVE.fullmatch(text)):
        raise PageError(
            f"Line {line}: `{text}` is an unknown directive. "
            "Use `file NAME`, `exit N`, `service`, `skip, REASON` or `setup`."
        )
    return tuple(group for group in match.groups() if group is not None)


def _block(part, line, directive):
    language = part["language"]
    action, argument = directive or ("run" if language in _RUN else "show", "")
    if language in _MISSPELLED or (action in ("exit", "service") and language not in _RUN):
        raise PageError(f"Line {line}: a `{language}` block cannot be run. Mark it sh or python.")
    code = textwrap.dedent(part["code"])
    return Block(line=line, language=language, code=code, action=action, argument=argument)


def _is_short(prose):
    prose = prose.strip()
    return len(prose) <= _SHORT_SENTENCE and not re.search(r"^#|\n\s*\n|[.?!]\s+\S", prose)


_UNITS = r"[kKMGT]i?B|B|bytes?|[mµun]?s|min|h|days?|[MGTP]?FLOPs?"
_MASKS = [
    (r"\x1b\[[0-9;]*[A-Za-z]", ""),
    (r"\bcpu \((?:[^()]|\([^()]*\))*\)", "cpu (PROCESSOR)"),
    (rf"{re.escape(cpu_name())}|AMD EPYC", "PROCESSOR"),
    # This zero is a verdict.
    (r"^Leak +0 B a step", "Leak none"),
    # Versions, then the ids of jobs and commits.
    (r"\b\d+\.\d+\.\d+(?:\+\w+)?", "0"),
    (r"(?<![\w.])(?:gc_)?[0-9a-f]{7,}\b(?!\.\d)", "0"),
    (rf"(?:(?<!\w)[-+])?\d+(?:[,_]\d{{3}})*(?:\.\d+)?(?:e[-+]?\d+)?(?: ?(?:{_UNITS})\b)?", "0"),
    (r"(?<!\S)[#▀-▟]+(?!\S)", ""),
    (r"([-=─_])\1{2,}", r"\1"),
    (r"\s+", " "),
    # The parts of the wall time are sorted by size, and a step's time may change by chance.
    (r"(?:<?0% (?:compute|python|data|communication|compile), )+", "PARTS, "),
    (r"^ ?step time 0 0 .*", "step time"),
]


def masked(line):
    """Without what differs between runs and machines."""
    for pattern, replacement in _MASKS:
        line = re.sub(pattern, replacement, line)
    return line.strip()


def missing_lines(shown, printed):
    """In any order, because rows that are sorted by time swap places."""
    real = {masked(line) for line in printed.splitlines()}

    def is_printed(line):
        start = masked(line.rstrip().removesuffix("..."))
        is_cut = line.rstrip().endswith("...")
        return not start or start in real or (is_cut and any(r.startswith(start) for r in real))

    return [line for line in shown.splitlines() if not is_printed(line)]


def _prose(page):
    return re.sub(r"<!--.*?-->", "", _PART.sub("", page), flags=re.DOTALL)


def links_of(path):
    """The relative links and pictures of a page, each as a file and an anchor."""
    prose = re.sub(r"`[^`\n]*`", "code", _prose(path.read_text(encoding="utf-8")))
    pattern = r"\]\(([^)\s]+)|^\[[^]]+\]: +(\S+)|\b(?:src|href)=\"([^\"]+)"
    for groups in re.findall(pattern, prose, re.MULTILINE):
        file, _, anchor = unquote("".join(groups)).partition("#")
        if not re.match(r"[a-z]+:", file):
            yield (path.parent / file if file else path).resolve(), anchor


def anchors_of(path):
    """As GitHub makes them from the headings."""
    prose, seen = _prose(path.read_text(encoding="utf-8")), Counter()
    anchors = set(re.findall(r"<a (?:id|name)=\"([^\"]+)", prose))
    for heading in re.findall(r"^#+ +(.+?) *$", prose, re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        slug = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return anchors


def broken_links(path):
    return [
        f"{file}#{anchor}".rstrip("#")
        for file, anchor in links_of(path)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors_of(file))
    ]
