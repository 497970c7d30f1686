// The page's shared parts: the key, the polling, and how figures are written. Text only ever goes in as text.
import { showLive } from "./live.js";
import { offerDesigns } from "./designer.js";

const POLL_MS = 2000;
// A frozen gateway accepts connections, and never answers.
const POLL_TIMEOUT_MS = 8000;
const DESIGN_TIMEOUT_MS = 120000;
const SAMPLES_KEPT = 300;
let samples = [];

export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function tile(label, value, detail, className = "") {
  const box = element("div", "", "tile");
  box.append(element("span", label), element("b", value, className), element("span", detail));
  return box;
}

const known = (write) => (number) => (Number.isFinite(number) ? write(number) : "–");
export const amount = known((n) => n.toLocaleString("en", n >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 }));
export const dollars = known((n) => `$${n >= 0.1 && n < 100 ? n.toFixed(2) : amount(n)}`);
export const duration = known((ms) => (ms >= 1000 ? `${amount(ms / 1000)}\u00a0s` : `${amount(ms)}\u00a0ms`));
// Rounded down, so that a miss never shows as 100%.
export const percent = known((share) => `${Math.floor(share * 1000 + 1e-6) / 10}%`);

export async function ask(path, body) {
  const key = sessionStorage.getItem("headway-key");
  const response = await fetch(`headway/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: key ? { authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(body ? DESIGN_TIMEOUT_MS : POLL_TIMEOUT_MS),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

function showOutage(isOut) {
  byId("notice").hidden = !isOut;
  document.querySelector("main").classList.toggle("old", isOut);
}

async function poll() {
  try {
    const figures = await ask(`dashboard?since=${samples.at(-1)?.at ?? 0}`);
    samples = [...samples, ...figures.samples].slice(-SAMPLES_KEPT);
    byId("login").hidden = true;
    document.querySelector("main").hidden = false;
    showOutage(false);
    const state = figures.ready ? element("span", "ready") : element("b", "not ready", "bad");
    byId("state").replaceChildren(`${figures.version} · `, state, ` · ${new Date().toLocaleTimeString()}`);
    showLive(figures, samples);
    offerDesigns(figures);
  } catch (error) {
    if (error.status === 401 || error.status === 403) {
      byId("login-error").textContent = sessionStorage.getItem("headway-key") ? "That is not the admin key." : "";
      byId("login").hidden = false;
      showOutage(false);
      document.querySelector("main").hidden = true;
      return;
    }
    showOutage(true);
    byId("state").replaceChildren(element("b", "no answer", "bad"));
  }
  setTimeout(poll, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds only ASCII, as every real key does.
  sessionStorage.setItem("headway-key", byId("key").value.trim().replace(/[^!-~]/g, "?"));
  byId("login").hidden = true;
  poll();
});
poll();
