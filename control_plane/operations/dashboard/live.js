// The live half of the page.
import { amount, byId, dollars, duration, element, percent, tile } from "./page.js";

const HOURS_A_MONTH = 720;
// Samples come every two seconds, so a longer gap is time of which nothing is known.
const GAP_S = 7;
const COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#db2777", "#65a30d", "#475569"];
const colours = new Map();

// Each gives a sample's values by the name of their line.
const flows = (sample) =>
  Object.entries(sample.models).flatMap(([model, { classes }]) => Object.entries(classes).map(([sla, own]) => [`${model}, ${sla}`, own, model, sla]));
const withStrays = (sample) => [...flows(sample), ...(sample.no_model ? [["no known model", sample.no_model, "not known", "–"]] : [])];
const byClass = (field) => (sample) => flows(sample).map(([name, own]) => [name, own[field]]);
const byModel = (field) => (sample) => Object.entries(sample.models).map(([name, own]) => [name, own[field]]);
const errorsOf = (own) => own.failed + own.refused + own.invalid;
const CHARTS = [
  ["Attainment", byClass("attainment"), { tickformat: ".0%", range: [0, 1.03] }],
  ["Errors a second", (sample) => withStrays(sample).map(([name, own]) => [name, own.requests ? (own.rate_rps * errorsOf(own)) / own.requests : 0])],
  ["Latency of whole answers, p95 in ms", byClass("latency_p95_ms")],
  ["TTFT, p95 in ms", (sample) => flows(sample).filter(([, , model]) => sample.models[model].streams).map(([name, own]) => [name, own.first_p95_ms])],
  ["TPOT, p95 in ms", byClass("tpot_p95_ms")],
  ["Requests a second", byClass("rate_rps")],
  ["Queued in the gateway", byClass("queued")],
  ["Mean batch size", byModel("batch_size")],
  ["KV cache in use", byModel("kv_used"), { tickformat: ".0%", range: [0, 1.03] }],
  ["Cache hits", byClass("cache_hits"), { tickformat: ".0%", range: [0, 1.03] }],
  ["Replicas", (sample) => Object.entries(sample.replicas)],
];

function fillTable(id, heads, rows, whenEmpty) {
  const row = (tag, cells) => {
    const line = element("tr");
    line.append(...cells.map((cell) => (Array.isArray(cell) ? element(tag, ...cell) : element(tag, cell))));
    return line;
  };
  byId(id).replaceChildren(...(rows.length ? [row("th", heads), ...rows.map((cells) => row("td", cells))] : [row("th", [whenEmpty])]));
}

const withGaps = (samples) =>
  samples.flatMap((sample, at) => (at && sample.at - samples[at - 1].at > GAP_S ? [{ at: sample.at - GAP_S / 2, models: {}, replicas: {} }, sample] : [sample]));

function drawChart([title, read, axis], index, samples, changes) {
  if (!byId("charts").children[index]) {
    const section = element("section");
    section.append(element("h2", title), element("div", "", "chart"));
    byId("charts").append(section);
  }
  const lines = new Map();
  samples.forEach((sample, at) => {
    for (const [name, value] of read(sample).filter(([, value]) => value !== null)) {
      if (!lines.has(name)) lines.set(name, samples.map(() => null));
      if (!colours.has(name)) colours.set(name, COLOURS[colours.size % COLOURS.length]);
      lines.get(name)[at] = value;
    }
  });
  const x = samples.map((sample) => new Date(sample.at * 1000));
  // Plotly reads a few HTML tags in a name.
  const traces = [...lines].map(([name, y]) => ({
    x, y, name: name.replaceAll("&", "&amp;").replaceAll("<", "&lt;"), mode: "lines", line: { color: colours.get(name), width: 2 },
  }));
  const marks = changes.map((change) => new Date(change.at)).filter((at) => at >= x[0]);
  Plotly.react(byId("charts").children[index].lastChild, traces, {
    height: 190, margin: { l: 46, r: 6, t: 4, b: 4 }, font: { size: 11, color: "#526075" }, showlegend: true,
    legend: { orientation: "h", y: -0.18, yanchor: "top" },
    xaxis: { type: "date", tickformat: "%H:%M:%S", nticks: 4, fixedrange: true, visible: traces.length > 0 },
    yaxis: { rangemode: "tozero", fixedrange: true, visible: traces.length > 0, ...axis },
    annotations: traces.length ? [] : [{ text: "nothing yet", showarrow: false, xref: "paper", yref: "paper" }],
    shapes: marks.map((at) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { color: "#94a3b8", width: 1, dash: "dot" } })),
  }, { displayModeBar: false, responsive: true });
}

export function showLive(figures, samples) {
  const latest = samples.at(-1) ?? { models: {} };
  const rows = withStrays(latest);
  const target = (sla) => figures.classes.find((each) => each.name === sla)?.attainment ?? null;
  const isShort = (own, sla) => own.attainment !== null && own.attainment < (target(sla) ?? 0);
  const rate = rows.reduce((sum, [, own]) => sum + own.rate_rps, 0);
  const up = figures.replicas.filter((replica) => replica.up).length;
  const hourly = up * figures.price_per_hour;
  const total = (count) => rows.reduce((sum, [, own]) => sum + count(own), 0);
  const promised = rows.filter(([, own, , sla]) => own.attainment !== null && target(sla));
  const worst = promised.toSorted((a, b) => a[1].attainment - b[1].attainment)[0];

  const warnings = [
    figures.settings_error && `The earlier settings are still in force: ${figures.settings_error}`,
    figures.redis_up === false && "Redis is not reachable, so this gateway is using its own limits and cache.",
    figures.history_error,
    figures.batches_error,
    figures.restarts && `Restarts of Triton: ${figures.restarts}. The last was at ${figures.last_restart}`,
    ...figures.models.map((model) => model.trouble && `${model.name}: ${model.trouble}`),
    figures.rollout && `Rolling out ${figures.rollout.name} to ${figures.rollout.model}: ${figures.rollout.progress}`,
    ...figures.models.map((model) => model.recommended && `Recommended for ${model.name}: ${model.recommended}. Apply it with: headway apply --model ${model.name} --recommended`),
  ];
  byId("warnings").replaceChildren(...warnings.filter(Boolean).map((text) => element("li", text)));
  byId("tiles").replaceChildren(
    tile("Lowest attainment", percent(worst?.[1].attainment), worst?.[0] ?? "no request with a target", worst ? (isShort(worst[1], worst[3]) ? "bad" : "good") : ""),
    tile("Requests a second", amount(rate), `${figures.open_requests} open`),
    tile("Errors", amount(total(errorsOf)), `of ${amount(total((own) => own.requests))} requests lately`, total(errorsOf) ? "bad" : ""),
    tile("Replicas", `${up} of ${figures.replicas.length}`, `${figures.replicas_needed} needed`, up < Math.max(figures.replicas_needed, figures.replicas.length) ? "bad" : ""),
    tile("Cost a month", dollars(hourly * HOURS_A_MONTH), `at ${dollars(figures.price_per_hour)} a replica-hour${figures.price_is_assumed ? ", assumed" : ""}`),
  );

  // The bill is split between models by the replicas that each needs, and between a model's classes by work.
  const demand = Object.values(latest.models).reduce((sum, model) => sum + model.demand, 0);
  const perMillion = (own, { classes, demand: its }) => {
    const work = Object.values(classes).reduce((sum, each) => sum + each.work, 0);
    return ((hourly * (its / demand) * (own.work / work)) / (own.rate_rps * 3600)) * 1e6;
  };
  const count = (number) => [amount(number), number ? "bad" : ""];
  const against = (ms, targetMs) => [duration(ms) + (targetMs ? ` (${duration(targetMs)})` : ""), targetMs && ms > targetMs ? "bad" : ""];
  const times = (own, streams) => (streams
    ? [duration(own.first_p50_ms), against(own.first_p95_ms, own.first_target_ms), against(own.tpot_p95_ms, own.tpot_target_ms), duration(own.latency_p50_ms), duration(own.latency_p95_ms)]
    : ["–", "–", "–", duration(own.latency_p50_ms), against(own.latency_p95_ms, own.first_target_ms)]);
  fillTable("classes",
    ["Model", "Class", "Attainment", "Requests", "Failed", "Refused", "Invalid", "Cancelled", "Queued", "TTFT p50", "TTFT p95", "TPOT p95", "Latency p50", "Latency p95", "A second", "Cache hits", "Per million"],
    rows.map(([, own, model, sla]) => [
      model, sla, [latest.models[model] ? `${percent(own.attainment)} (${target(sla) ? percent(target(sla)) : "best effort"})` : "–", isShort(own, sla) ? "bad" : ""],
      amount(own.requests), count(own.failed), count(own.refused), count(own.invalid), amount(own.cancelled), amount(own.queued),
      ...times(own, latest.models[model]?.streams), amount(own.rate_rps), percent(own.cache_hits), dollars(latest.models[model] && perMillion(own, latest.models[model])),
    ]), figures.open_requests ? `None has ended lately, and ${figures.open_requests} are open.` : "No requests lately.");
  const when = (instant) => (instant ? new Date(instant).toLocaleString() : "–");
  byId("batches-section").hidden = !figures.batches.length;
  fillTable("batches", ["Batch", "Tenant", "Model", "State", "Done", "Failed", "Expected end", "Expires"],
    figures.batches.map((each) => [
      each.id, each.tenant, each.model, [each.trouble || each.status + (each.is_raised ? ", raised" : ""), each.trouble ? "bad" : ""],
      `${amount(each.completed)} of ${amount(each.total)}`, count(each.failed), [when(each.expected_end), each.expected_end > each.expires_at ? "bad" : ""], when(each.expires_at),
    ]), "");
  fillTable("replicas", ["Address", "State", "In flight", "Models", "Reserved for"],
    figures.replicas.map((each) => [each.address, [each.trouble || "up", each.trouble ? "bad" : "good"], amount(each.in_flight), each.models.join(", "), each.reserved_for.join(", ") || "–"]),
    "No replica has been found.");
  byId("loop").textContent = `the feedback loop is ${figures.feedback ? "on" : "off"}`;
  fillTable("changes", ["When", "Model", "Kind", "What", "Outcome", "Why"],
    figures.changes.map((each) => [new Date(each.at).toLocaleString(), each.model, each.kind, each.summary + (each.changed ? `: ${each.changed}` : ""), [each.outcome, /failed|refused|rolled/.test(each.outcome) ? "bad" : ""], each.reason]),
    "Nothing has been changed.");
  CHARTS.forEach((chart, index) => drawChart(chart, index, withGaps(samples), figures.changes));
}
