"""Keeps the parts of each graph's cache key, from which `preheat explain` tells why a graph missed."""

import collections
import hashlib
import json
import os
import re

from preheat_agent import settings

_PART = re.compile(r"\[(\w+)\] ((\w+)(?:\[.*?\])?): (.*)", re.DOTALL)
_TEXT_LENGTH = 160

_written: set[str] = set()


def keep(graph: str, key: str, lines: list[str], missed: bool) -> None:
    """Parts are grouped by their attribute. Most groups, such as Inductor's settings, are the same for all graphs."""
    groups: dict[str, dict[str, dict[str, str]]] = collections.defaultdict(dict)
    for line in lines:
        if part := _PART.match(line):
            digest, label, attribute, text = part.groups()
            # The graph's own text is a pickle, which would tell a reader nothing.
            groups[attribute][label] = {
                "hash": digest[:12],
                "text": "" if attribute == "gm" else " ".join(text.split())[:_TEXT_LENGTH],
            }
    records: list[object] = []
    names = []
    for parts in groups.values():
        names.append(name := hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16])
        if name not in _written:
            _written.add(name)
            records.append({"group": name, "parts": parts})
    records.append(
        {"rank": os.path.basename(settings.RANK_FOLDER), "graph": graph, "key": key, "groups": names, "missed": missed}
    )
    with open(os.path.join(settings.RANK_FOLDER, "keys"), "ab", buffering=0) as file:
        file.write(
            "".join(json.dumps(record, ensure_ascii=False) + "\0" for record in records).encode(errors="replace")
        )
