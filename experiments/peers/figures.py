"""Our speed beside that of other engines."""

from matplotlib.patches import Patch

from experiments.harness.results import Result
from experiments.harness.shipped import Shipped
from experiments.peers import summary
from experiments.render.chart import chart
from experiments.render.plotter import GREY, INK, Drawing, Plotter
from experiments.render.words import number


@chart("peers", "timed")
def peers(result: Result, plotter: Plotter) -> Drawing | None:
    say, ratios = plotter.say, summary.speed_ups(result).drop(columns="our_mode")
    if ratios.empty:
        return None
    engines, _, widths = (column for _, column in ratios["peer"].str.partition(" ").items())
    either = say("peers.either")  # a peer's fastest width may differ from panel to panel
    widths = widths.groupby([ratios["ours"], engines]).transform(lambda own: either.join(own.unique()))
    matches = ratios["ours"] + " / " + engines + " " + widths
    labels = list(matches.unique())
    models = list(ratios["model"].unique())
    is_one_row = (ratios["phase"] == "decode") & (ratios["batch"] == 1)
    shown = ratios[is_one_row] if plotter.on_slide and is_one_row.any() else ratios
    cells = list(shown.groupby(["phase", "context", "batch"], sort=False))
    figure, axes = plotter.panels(len(cells), height=1.2 + 0.5 * len(labels), share_y=True, per_row=4)
    for ax, ((phase, context, batch), cell) in zip(axes, cells, strict=True):
        for name, own in cell.groupby("model", sort=False):
            height = 0.8 / len(models)
            places = [labels.index(match) - 0.4 + height * (models.index(name) + 0.5) for match in matches[own.index]]
            texts = [f"{value:.2f}" for value in own["mid"]]
            bars = plotter.bars(ax, places, own, texts, plotter.colour(str(name)), height)
            for bar, is_lossy in zip(bars, own["lossy"], strict=True):
                bar.set(**({"hatch": "//", "edgecolor": "white"} if is_lossy else {}))
        ax.axvline(1, color=INK, linewidth=1, linestyle=":")
        ax.set_xlim(0, 1.3 * max(1, ratios["high"].max()))  # one scale, with room for each bar's number
        plotter.rows(ax, labels)
        title = say("peers.panel", phase=say.term(phase), context=int(context), batch=int(batch))
        ax.set(title=title, xlabel=say("peers.axis"))
    lossy = {say("peers.lossy"): Patch(facecolor=GREY, edgecolor="white", hatch="//")} if ratios["lossy"].any() else {}
    plotter.legend(figure, plotter.model_keys(ratios["model"]) | lossy)
    sentences = []
    if isinstance(result, Shipped):
        sentences.append(say("peers.borrowed", device=result.meta["machine"]["device"]))
    same_width = ~ratios["lossy"] | (engines != "transformers")
    typical = ratios[same_width & is_one_row].groupby(engines, sort=False)["mid"].median()
    if len(typical):
        multiples = [say("peers.multiple", peer=engine, times=number(times)) for engine, times in typical.items()]
        sentences.append(say("peers.decode", multiples=say.series(multiples)))
    if behind := int((ratios["high"] < 1).sum()):
        sentences.append(say("peers.behind", behind=behind, all=len(ratios)))
    absent = result.rows[result.rows["status"].isin(["skipped", "failed"])].drop_duplicates(["engine", "note"])
    for t in absent.itertuples():
        if t.engine == "ours":
            sentences.append(say("peers.ours_absent", weights=t.weights, reason=t.note))
        else:
            sentences.append(say("peers.absent", engine=t.engine, reason=t.note))
    return Drawing(
        figure, ratios.assign(typical=engines.map(typical).where(same_width & is_one_row)), say.sentences(*sentences)
    )
