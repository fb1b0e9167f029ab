const form = document.getElementById("calculator");
const models = JSON.parse(document.getElementById("models").textContent);

function show(id, bytes) {
  const cell = document.getElementById(id);
  const gib = (bytes / 2 ** 30).toPrecision(3), gb = (bytes / 1e9).toPrecision(3);
  cell.dataset.bytes = bytes;
  cell.textContent = Number.isNaN(bytes) ? "–" : `${Number(gib)} GiB (${Number(gb)} GB)`;
}

function update() {
  const value = name => Number(form.elements[name].value);
  const model = models[value("model")], valid = form.checkValidity(), words = form.dataset;
  const weights = model.parameters * value("dtype");
  const kv = valid ? model.kv * value("context") * value("batch") * value("dtype") : NaN;
  show("weights", weights);
  show("kv", kv);
  show("total", weights + kv);
  document.getElementById("answer").textContent =
    !valid ? words.invalid
    : value("context") > model.limit ? `${words.past} ${model.limit.toLocaleString("en")}`
    : weights + kv <= value("card") * 2 ** 30 ? words.fits : words.large;
}

form.addEventListener("input", update);
form.addEventListener("submit", event => event.preventDefault());
update();
