"""Published models' sizes, as config.json files."""

import json
from pathlib import Path

_LINES = (Path(__file__).parents[1] / "data" / "model_sizes.jsonl").read_text().splitlines()
CONFIGS = {item["model"]: item["config"] for item in map(json.loads, _LINES)}
V3 = "deepseek-ai/DeepSeek-V3"


def write_snapshot(hub_cache, model, config=None, commit="a" * 40, ref="main"):
    """Puts a model's config.json into a Hugging Face cache, and returns the snapshot's folder."""
    repository = hub_cache / f"models--{model.replace('/', '--')}"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(config or CONFIGS[model]))
    if ref:
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / ref).write_text(commit)
    return snapshot
