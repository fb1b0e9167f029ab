{
  const form = document.getElementById("calculator");
  const answer = document.getElementById("calculator-answer");
  const { models, cards, constants, words } = JSON.parse(document.getElementById("calculator-data").textContent);
  const [LEFT, RIGHT, TOP, BOTTOM] = [62, 330, 30, 180];
  const COLOURS = ["old", "new"];
  const value = name => name === "context" ? tokens(form.elements.context.value) : Number(form.elements[name].value);
  const card = () => cards.find(card => card.name === form.elements.card.value);
  const whole = number => Math.round(number).toLocaleString("en");
  const rounded = number => number >= 100 ? whole(number) : Number(number.toPrecision(3));

  // 32768, 32,768 or 32k, in Latin or full-width characters.
  function tokens(typed) {
    const found = typed.normalize("NFKC").trim().match(/^(\d{1,3}(?:[, ]\d{3})+|\d+(?:\.\d+)?) ?([km]?)$/i);
    const count = found && found[1].replace(/[, ]/g, "") * 1024 ** ["", "k", "m"].indexOf(found[2].toLowerCase());
    return Number.isInteger(count) && count >= 1 && count <= 1e7 ? count : NaN;
  }

  function size(bytes) {
    if (Number.isNaN(bytes)) return "–";
    const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
    return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  }

  // As `peak` in fit/activations.py.
  function activations(rule, context) {
    const batch = value("batch");
    const prompt = Math.max(context - 1, 1);
    const chunk = Math.max(rule.least_chunk, Math.floor(rule.tokens_per_pass / batch));
    const tokens = Math.min(prompt, chunk);
    const layer = batch * (rule.per_row + tokens * rule.per_token);
    const logits = batch * rule.logits;
    if (tokens === prompt) return rule.buffers + Math.max(layer, logits);
    const mask = tokens * prompt;
    return rule.buffers + logits + mask * rule.itemsize + Math.max(layer, mask * 4);
  }

  // Each kind of layer holds a state, and its tokens up to any window. A cache of another form has no terms.
  function estimate(model) {
    const terms = model.cache[value("dtype")];
    const bytes = (term, tokens) => term.state_bytes + term.bytes_per_token * Math.min(tokens, term.window ?? tokens);
    const held = tokens => terms ? value("batch") * terms.reduce((sum, term) => sum + bytes(term, tokens), 0) : NaN;
    const weights = model.parameters * value("dtype");
    const rule = model.activations?.[value("dtype")];
    const peak = tokens => weights + held(tokens) + (rule ? activations(rule, tokens) : 0);  // with no rule, the least
    const fits = tokens => peak(tokens) <= card().memory;
    let longest = 0;
    for (let step = 2 ** 40; step >= 1; step /= 2) {
      if (longest + step <= model.limit && fits(longest + step)) longest += step;
    }
    const context = value("context");
    let verdict = "fits";
    if (context > model.limit) verdict = "past_context";
    else if (!terms) verdict = "irregular";
    else if (!fits(context)) verdict = "too_large";
    else if (!rule) verdict = "unknown";
    const other = rule ? activations(rule, context) : NaN;
    return { ...model, terms, rule, held, weights, kv: held(context), other, total: peak(context), verdict, longest };
  }

  const tflops = () => value("dtype") === 4 ? card().tflops_float32 : card().tflops;

  // The key of the words that say why a model has no estimated speed, if it has none.
  function whyNoSpeed({ step, terms, verdict }) {
    if (verdict === "past_context") return "no_speed_past_context";
    if (verdict === "too_large") return "no_speed_too_large";
    if (!step || !terms) return "no_speed_own_parts";
    return tflops() ? null : "no_speed_float32";
  }

  // As in cards/estimate.py. For each engine, tokens per second for one sequence, with the low and high ends.
  function speeds({ step, kv }) {
    const next = Math.max(1, step.flops.findIndex(([context]) => context >= value("context")));
    const [[start, least], [end, most]] = step.flops.slice(next - 1, next + 1);
    const flops = value("batch") * (least + (most - least) * (value("context") - start) / (end - start));
    const expertsUsed = 1 - (1 - step.active_share) ** value("batch");
    const weights = (step.weights + step.expert_weights * expertsUsed) * value("dtype");
    const reading = cacheFactor => (weights + cacheFactor * kv) / (card().bandwidth * 1e9);
    const computing = flops / (tflops() * 1e12);
    const onCard = cacheFactor => step.layers * constants.layer_us / 1e6
      + reading(cacheFactor) / constants.bandwidth_share
      + computing / constants.flop_share;
    const onHost = (step.launches + step.expert_launches * expertsUsed) * constants.eager_launch_us / 1e6;
    const ceiling = 1 / Math.max(reading(1), computing);
    const range = (seconds, spread) => [1 / seconds, 1 / seconds / spread, Math.min(spread / seconds, ceiling)];
    return {
      speed: range(onCard(card().is_before_ampere ? constants.old_cache_factor : 1), constants.spread),
      eager: range(Math.max(onHost, onCard(constants.eager_cache_factor * step.group_size)), constants.eager_spread),
    };
  }

  // As in fit/measured.py: for each kind of engine, the row that is nearest in dtype, then batch, then context.
  function nearestPublished(model) {
    const dtype = value("dtype") === 4 ? "float32" : "16 bits";
    const further = (a, b, key, asked) => Math.abs(a[key] - asked) - Math.abs(b[key] - asked);
    const rows = model.published.filter(row => row.card === card().name);
    rows.sort((a, b) => (b.dtype === dtype) - (a.dtype === dtype)
      || further(a, b, "batch", value("batch"))
      || further(a, b, "prompt_tokens", value("context")));
    return [false, true].flatMap(isEager => rows.find(row => row.is_eager === isEager) ?? []);
  }

  function quotation(row) {
    const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
    const settings = words.measured_with
      .replace("{engine}", row.engine)
      .replace("{dtype}", row.dtype.replace(" bits", words.bits))
      .replace("{batch}", whole(row.batch))
      .replace("{prompt}", whole(row.prompt_tokens));
    const isFar = (measured, asked) => Math.max(measured / asked, asked / measured) > 4;
    const caution = isFar(row.batch, value("batch")) || isFar(row.prompt_tokens, value("context"));
    const paragraph = make("p");
    paragraph.append(
      make("strong", { textContent: rounded(row.decode_rate) }),
      ` ${settings}${row.includes_prefill ? words.with_prefill : ""}${caution ? words.other_setting : ""} · `,
      make("a", { textContent: row.source.name, href: row.source.address }),
    );
    return paragraph;
  }

  function shape(tag, attributes, content = "") {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, setting] of Object.entries(attributes)) element.setAttribute(name, setting);
    element.textContent = content;
    return element;
  }
  const text = (x, y, content, colour, fontSize, anchor) =>
    shape("text", { x, y, class: colour, "font-size": fontSize, "text-anchor": anchor }, content);
  const line = (points, colour, width, dashes = "none") =>
    shape("polyline", { points: points.join(" "), class: colour, "stroke-width": width, "stroke-dasharray": dashes });
  const bar = (x, y, width, colour, opacity) =>
    shape("rect", { x, y, width, height: 30, class: colour, "fill-opacity": opacity });

  function* curves(pair) {
    const context = value("context");
    const most = 2 ** Math.ceil(Math.log2(Math.max(2, ...pair.map(model => model.kv || 0))));
    yield text(LEFT, 10, words.kv, "ink", 13, "start");
    for (const share of [0, 0.5, 1]) {
      const y = BOTTOM - share * (BOTTOM - TOP);
      yield line([[LEFT, y], [RIGHT, y]], "rule", 1);
      yield text(LEFT - 6, y, size(share * most), "soft", 12, "end");
    }
    yield text(LEFT, BOTTOM + 14, "0", "soft", 12, "middle");
    yield text(RIGHT, BOTTOM + 14, whole(context), "soft", 12, "end");
    yield text((LEFT + RIGHT) / 2, BOTTOM + 30, words.context, "soft", 12, "middle");
    for (const [index, model] of pair.entries()) {
      if (!model.terms) continue;
      const point = tokens => [LEFT + (RIGHT - LEFT) * tokens / context, BOTTOM - (BOTTOM - TOP) * model.held(tokens) / most];
      const end = Math.min(context, model.limit);
      const windows = model.terms.map(term => term.window).filter(window => window && window < end);
      yield line([0, ...windows.sort((a, b) => a - b), end].map(point), COLOURS[index], 2.5);
      if (end < context) yield line([end, context].map(point), COLOURS[index], 1.5, "4 3");
    }
  }

  function* bars(pair) {
    const { memory } = card();
    const scale = (RIGHT - 10) / Math.max(memory, ...pair.map(model => model.total || model.weights));
    yield text(10, 10, words.bars, "ink", 13, "start");
    for (const [index, model] of pair.entries()) {
      const y = 64 + 70 * index;
      yield text(10, y - 14, model.name, COLOURS[index], 13, "start");
      yield bar(10, y, model.weights * scale, COLOURS[index], 0.35);
      if (model.terms) yield bar(10 + model.weights * scale, y, model.kv * scale, COLOURS[index], 1);
      if (model.terms && model.rule) yield bar(10 + (model.weights + model.kv) * scale, y, model.other * scale, "soft", 0.5);
    }
    const x = 10 + memory * scale;
    yield line([[x, TOP], [x, BOTTOM]], "ink", 1.5, "4 3");
    yield text(Math.min(Math.max(x, 50), 290), BOTTOM + 14, `${words.usable} ${Number((memory / 2 ** 30).toPrecision(4))} GiB`, "ink", 12, "middle");
  }

  function tabulate(model, index) {
    const cell = row => answer.querySelector(`[data-row="${row}"]`).cells[index + 1];
    const say = (key, figure = whole(model.limit)) => words[key].replace("{figure}", figure);
    cell("name").textContent = model.name;
    for (const row of ["weights", "kv", "other", "total"]) {
      cell(row).dataset.bytes = model[row];
      cell(row).textContent = size(model[row]);
    }
    if (model.total >= 2 ** 30) cell("total").append(` (${rounded(model.total / 1e9)}\u00a0GB)`);
    if (!model.rule) cell("other").textContent = say("not_known");
    if (!model.rule && model.terms) cell("total").textContent = say("more_than", size(model.total));
    cell("verdict").dataset.verdict = model.verdict;
    cell("verdict").textContent = say(model.verdict);
    cell("longest").textContent = model.longest === model.limit ? say("at_limit") : whole(model.longest);
    if (!model.rule && model.longest) cell("longest").textContent = say("at_most", whole(model.longest));
    if (!model.terms) cell("longest").textContent = "–";
    const published = nearestPublished(model).map(quotation);
    cell("published").replaceChildren(...published.length ? published : [say("none_published")]);
    const reason = whyNoSpeed(model);
    for (const row of ["speed", "eager"]) {
      const rates = reason ? null : speeds(model)[row];
      cell(row).dataset.rates = JSON.stringify(rates);
      cell(row).textContent = reason ? say(reason) : `≈ ${rounded(rates[0])} (${rounded(rates[1])}–${rounded(rates[2])})`;
    }
  }

  function update() {
    answer.hidden = !form.checkValidity() || Number.isNaN(value("context"));
    document.getElementById("calculator-invalid").hidden = !answer.hidden;
    if (answer.hidden) return;
    const pair = ["first", "second"].map(name => estimate(models[value(name)]));
    const [left, right] = answer.querySelectorAll("svg");
    left.replaceChildren(...curves(pair));
    right.replaceChildren(...bars(pair));
    pair.forEach(tabulate);
  }

  // The settings live in the address, so they outlast a reload or a change of language, and can be shared.
  // The form has autocomplete="off", or after Back the browser would restore it without the address.
  const setting = field => field.selectedOptions ? field.selectedOptions[0].text : field.value;
  for (const field of form.elements) {
    const kept = new URLSearchParams(location.search).get(field.name);
    const option = [...field.options ?? []].find(option => option.text === kept);
    if (option) option.selected = true;
    else if (kept !== null && !field.options) field.value = kept;
  }
  form.addEventListener("input", event => {
    update();
    remember(event.target.name, setting(event.target));
  });
  form.addEventListener("submit", event => event.preventDefault());
  update();
}
