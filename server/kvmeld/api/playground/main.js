// Everything that a model or the server says is shown through textContent, so it stays text.

const $ = (id) => document.getElementById(id);
const METHODS = {
  receiver_only: ["Receiver alone", "It sees only the prompt."],
  t2t: ["Text-to-text", "It reads the sharer's draft as text."],
  draft_kv: ["Draft-KV", "It reads the draft's KV states."],
  c2c: ["Cache-to-Cache", "The sharer's KV is fused into its own."],
  t_c2c: ["Text and Cache-to-Cache", "It reads the draft, and the sharer's KV is fused in."],
};
let models = [];
let running = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value.trim()) headers.Authorization = `Bearer ${$("key").value.trim()}`;
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-label").hidden = false;
    $("key").focus();
    throw new Error("Enter this server's API key.");
  }
  const { error } = await response.json();
  throw Object.assign(new Error(error.message), { param: error.param });
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("The connection was lost.");
}

const chosenModel = () => models.find((model) => model.id === $("model").value);

function describeModel() {
  const { sharers, receiver } = chosenModel();
  const short = (name) => name.split("/").pop();
  $("models").textContent = `${sharers.map(short).join(" + ")} → ${short(receiver)}`;
}

async function loadModels() {
  ({ data: models } = await (await call("models")).json());
  $("model").replaceChildren(...models.map((model) => new Option(model.id)));
  describeModel();
}

function makePane(method) {
  const pane = $("pane").content.firstElementChild.cloneNode(true);
  pane.dataset.method = method;
  [pane.querySelector("h2").textContent, pane.querySelector(".about").textContent] = METHODS[method];
  return pane;
}

// The bars share one scale: the slowest answer fills its own.
function drawTimings(timings) {
  const longest = Math.max(...[...timings.values()].map((stages) => stages.total));
  for (const [pane, stages] of timings) {
    const [bar, list] = [pane.querySelector(".bar"), pane.querySelector(".stages")];
    bar.replaceChildren();
    list.replaceChildren();
    for (const [stage, ms] of Object.entries(stages).filter(([, ms]) => ms > 0)) {
      const textContent = `${stage.replace("_", " ")} ${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
      list.append(Object.assign(document.createElement("li"), { className: stage, textContent }));
      if (stage === "total") continue;
      const part = Object.assign(document.createElement("span"), { className: stage });
      part.style.width = `${(100 * ms) / longest}%`;
      bar.append(part);
    }
  }
}

async function answer(pane, body, signal, timings) {
  const post = (more) => call("collaborate", { method: "POST", body: JSON.stringify({ ...body, ...more }), signal });
  pane.ariaBusy = "true";
  try {
    const response = await post({ return_draft: true }).catch((error) => {
      if (error.param !== "return_draft") throw error;
      return post({}); // the operator forbids drafts
    });
    for await (const chunk of chunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { content, draft } = chunk.choices[0].delta;
      pane.querySelector(".answer").append(content ?? "");
      if (draft) {
        pane.querySelector("details").hidden = false;
        pane.querySelector("details .draft").append(draft);
      }
      if (chunk.collaboration) drawTimings(timings.set(pane, chunk.collaboration.timings_ms));
    }
  } catch (error) {
    pane.querySelector(".error").textContent = signal.aborted ? "Stopped." : error.message;
  }
  pane.ariaBusy = "false";
}

async function send() {
  running?.abort();
  const own = (running = new AbortController());
  $("status").textContent = "";
  if (!models.length) await loadModels();
  const [evidence, ownEvidence] = ["evidence", "own-evidence"].map((id) => $(id).value.trim());
  const asking = (text) => [{ role: "user", content: [text, $("prompt").value].filter(Boolean).join(" ") }];
  const tokens = $("tokens").valueAsNumber;
  const { id: model, methods: [latent] } = chosenModel();
  const body = { model, messages: asking(ownEvidence), max_tokens: tokens, max_draft_tokens: tokens, stream: true };
  if (evidence || ownEvidence) body.sharer_messages = asking(evidence);
  // c2c has no private evidence, so that goes through the draft.
  const methods = new Set(["receiver_only", "t2t", latent === "c2c" && body.sharer_messages ? "t_c2c" : latent]);
  const panes = [...methods].map(makePane);
  const timings = new Map();
  $("panes").replaceChildren(...panes);
  $("stop").disabled = false;
  await Promise.all(panes.map((pane) => answer(pane, { ...body, method: pane.dataset.method }, own.signal, timings)));
  if (running === own) $("stop").disabled = true;
}

const report = (error) => ($("status").textContent = error.message);

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  send().catch(report);
});
$("stop").addEventListener("click", () => running.abort());
$("model").addEventListener("change", describeModel);
$("key").addEventListener("change", () => models.length || loadModels().then(() => report({ message: "" }), report));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
});
loadModels().catch(report);
