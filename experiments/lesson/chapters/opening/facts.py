"""Whose machine the timings are from, and how small the trained models are."""

from experiments.lesson.facts import Values
from experiments.lesson.saved import SavedResults
from experiments.render.plotter import Plotter


def machine(saved: SavedResults, plotter: Plotter) -> Values:
    result = saved.find("latency") or saved.find("kv_memory")
    found = result.meta["machine"] if result else {}
    device = plotter.say.device(str(found.get("device")))
    return {"is_measured": bool(found), "device": device, "is_gpu": found.get("device_type") == "cuda"}


def tiny(saved: SavedResults, plotter: Plotter) -> Values:
    ablation = saved.need("ablation")
    return {
        "layers": max(config["n_layers"] for config in ablation.settings["variants"].values()),
        "parameters": f"{ablation.rows['non_embedding'].iloc[0]:,.0f}",
        "tokens": f"{ablation.settings['tokens']:,}",
    }


GROUPS = {"machine": machine, "tiny": tiny}
