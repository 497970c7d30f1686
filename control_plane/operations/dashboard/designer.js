// The designer: each move asks the gateway's simulator, one question at a time.
import { amount, ask, byId, dollars, duration, element, percent, tile } from "./page.js";

const ladder = (least, most) =>
  [-2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) => [1, 1.5, 2, 3, 5, 7].map((step) => +(step * 10 ** power).toPrecision(2))).filter((n) => n >= least && n <= most);
const TOKENS = [4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024];
let sliders;
let designs = [];
let offered = "";
let asking = false;
let hasMoved = false;
let wasUnanswered = false;
// Each machine has its own price, so each has its own slider.
const prices = new Map();

function slider(id, label, values, value, write) {
  const stops = [...new Set([...values, value])].sort((a, b) => a - b);
  const [box, output] = [element("label", label), element("output", write(value))];
  const input = Object.assign(element("input"), { id, type: "range", min: 0, max: stops.length - 1, value: stops.indexOf(value) });
  input.addEventListener("input", () => {
    output.textContent = write(stops[input.value]);
    predict();
  });
  box.append(output, input);
  byId("sliders").append(box);
  return { box, get value() { return stops[input.value]; } };
}

function question() {
  const { model, streams, price_per_hour } = designs[byId("design-model").selectedIndex];
  if (!prices.has(price_per_hour)) prices.set(price_per_hour, slider(prices.size ? `price-${prices.size}` : "price", "Price of a replica-hour", ladder(0.01, 100), price_per_hour, dollars));
  for (const [price, { box }] of prices) box.hidden = price !== price_per_hour;
  sliders.tpot.box.hidden = sliders.output.box.hidden = !streams;
  const first = `${sliders.first.value}ms`;
  const spread = (median) => ({ median, p95: 2 * median });
  return {
    model,
    sla: { attainment: sliders.attainment.value, ...(streams ? { ttft: first, tpot: `${sliders.tpot.value}ms` } : { latency: first }) },
    workload: { arrivals: byId("design-arrivals").value, prompt_tokens: spread(sliders.prompt.value), output_tokens: spread(sliders.output.value) },
    price_per_hour: prices.get(price_per_hour).value, daily_requests: sliders.daily.value, peak_factor: sliders.peak.value,
  };
}

function offer({ file, base64, command }) {
  const content = new Blob([Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))]);
  const link = Object.assign(element("a", `Download ${file}`), { href: URL.createObjectURL(content), download: file });
  return [link, command ? element("code", command) : element("p", "It is for an A100, and not for this gateway's replicas.", "note")];
}

function inForce({ measured_rps, measured_sla, measured_tokens, download }, present_rps) {
  const lengths = measured_tokens ? `, at ${measured_tokens.filter(Boolean).map(amount).join(" + ")} tokens` : "";
  const tiles = element("div", "", "tiles");
  tiles.append(
    tile("Predicted goodput", amount(present_rps), "for the targets above"),
    tile("Measured goodput", amount(measured_rps), measured_rps ? `by its tune, for ${measured_sla}${lengths}` : "it has not been tuned"),
  );
  return [element("h2", "The config in force"), tiles, ...offer(download)];
}

function show({ goodput_rps, present_rps, cost, settings, download, in_force }) {
  byId("design-error").textContent = cost ? "" : "No config is predicted to meet these targets, even when idle.";
  byId("design-tiles").replaceChildren(...(cost ? [
    tile("Predicted goodput", amount(goodput_rps), "requests/s a replica"),
    tile("Predicted cost", dollars(cost.bill.per_month), `a month, for ${amount(cost.replicas)} replica${cost.replicas > 1 ? "s" : ""}`),
  ] : []));
  byId("design-settings").replaceChildren(...Object.entries(cost ? settings : {}).map(([key, value]) => element("li", `${key} ${value}`)));
  for (const link of byId("design").querySelectorAll("a")) URL.revokeObjectURL(link.href);
  byId("downloads").replaceChildren(...(download ? offer(download) : []));
  byId("in-force").replaceChildren(...(in_force ? inForce(in_force, present_rps) : []));
}

async function predict() {
  hasMoved = true;
  if (asking) return;
  asking = true;
  byId("design").ariaBusy = "true";
  while (hasMoved) {
    hasMoved = wasUnanswered = false;
    try {
      show(await ask("design", question()));
    } catch (error) {
      show({});
      byId("design-error").textContent = error.status ? error.message : "The gateway did not answer.";
      // Only a refusal of the question itself would come again.
      wasUnanswered = error.status !== 400;
    }
  }
  byId("design").ariaBusy = "false";
  asking = false;
}

export function offerDesigns(figures) {
  const asked = JSON.stringify([figures.designs, figures.models.map(({ applied }) => applied)]);
  if (asked === offered) return wasUnanswered && predict();
  offered = asked;
  const chosen = designs[byId("design-model").selectedIndex]?.model;
  designs = figures.designs;
  const label = ({ model }) => (figures.models.some(({ name }) => name === model) ? model : `${model} (an estimate)`);
  byId("design-model").replaceChildren(...designs.map((each) => element("option", label(each))));
  byId("design-model").selectedIndex = Math.max(0, designs.findIndex(({ model }) => model === chosen));
  if (!sliders) {
    const { attainment, targets_s } = figures.classes.find((each) => each.is_default);
    sliders = {
      first: slider("first", "TTFT or latency", ladder(10, 30000), 1000 * (targets_s.ttft ?? targets_s.latency ?? 0.5), duration),
      tpot: slider("tpot", "TPOT", ladder(5, 2000), 1000 * (targets_s.tpot ?? 0.1), duration),
      attainment: slider("attainment", "Attainment", [0.9, 0.95, 0.98, 0.99, 0.999], attainment ?? 0.9, percent),
      prompt: slider("prompt", "Median prompt tokens", TOKENS, 32, amount),
      output: slider("output", "Median output tokens", TOKENS.slice(0, -4), 24, amount),
      daily: slider("daily", "Requests a day", ladder(1e3, 1e9), 1e6, amount),
      peak: slider("peak", "Peak over the mean rate", [1, 1.5, 2, 3, 5, 10], 2, (n) => `${n}×`),
    };
    for (const id of ["design-model", "design-arrivals"]) byId(id).addEventListener("change", predict);
  }
  predict();
}
