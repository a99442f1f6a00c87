"""The results file: one machine's rows, each saved as soon as it is measured."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parent / "results"


def default_path(hardware):
    name = hardware["gpu"] or f"{hardware['cpu']} {hardware['vectors']} {hardware['threads']} threads"
    name = "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)", "", name.lower())))
    return (FOLDER.parents[1] / "build" / "tiny" if hardware["tiny"] else FOLDER) / f"{name}.json"


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(part) for key, part in value.items()}
    return float(f"{value:.5g}") if isinstance(value, float) else value


def write_json(path, content):
    """A run that is killed leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")
    draft.replace(path)


def _measured(row):
    return "contenders" in row or "starts" in row


class Results:
    def __init__(self, path, hardware):
        self.path, self.hardware, self.rows = path, hardware, {}
        if not path.exists():
            return
        try:
            found = json.loads(path.read_bytes())
            recorded, self.rows = found["hardware"], found["rows"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a results file; give --results another path") from error
        if recorded != hardware:
            raise ValueError(
                f"{path} is from {recorded}, and this is {hardware}; give --results another path"
            )

    def record(self, name, row):
        # A run that leaves a row out does not erase its measurement.
        if "skipped" in row and _measured(self.rows.get(name, {})):
            return
        self.rows[name] = _rounded(row)
        write_json(self.path, {"hardware": self.hardware, "rows": self.rows})

    def has(self, name, source, compiled):
        """Whether this source has a sound measurement of the row, with torch.compile tried if that is wanted."""
        row = self.rows.get(name, {})
        sound = _measured(row) and "failed" not in row and row["run"]["source"] == source
        return sound and (row.get("tried_compiling", True) or not compiled)
