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


def hub_of_shipped_configs(hub):
    """Fills a Hugging Face cache with the models that configs/ names, and returns the variables that select it."""
    for model in ("deepseek-ai/DeepSeek-V3.2", "zai-org/GLM-5-FP8", "XiaomiMiMo/MiMo-V2-Flash"):
        write_snapshot(hub, model)
    write_snapshot(hub, "XiaomiMiMo/MiMo-V2.5", {"model_type": "mimo_v2"})
    return {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
