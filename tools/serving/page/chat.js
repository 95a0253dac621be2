// The conversation, and the streams that fill it.

const $ = (id) => document.getElementById(id);
const turns = [];  // Each has its question, its place on the page, and the answer that counts.
let running = null;  // The AbortController of the turn that is being answered.

// One answer, with its speed and who drafted each part.
class Lane {
  text = "";
  steps = 0;
  tokens = [];  // Each has its `drafter`, and its `offset` in code points, as the server counts.

  constructor(parent, title) {
    const lane = add(parent, "section", { className: "lane" });
    if (title) add(lane, "h2", { textContent: title });
    this.answer = add(lane, "div", { className: "answer" });
    this.speed = add(lane, "p", { className: "speed" });
    this.legend = add(lane, "p", { className: "legend" });
  }

  // The speed counts from the first token on, so it leaves out the prefill.
  get rate() {
    const seconds = (this.lastTime - this.first?.time) / 1000;
    return seconds > 0 ? (this.tokens.length - this.first.tokens) / seconds : 0;
  }

  take({ delta, drafting, finish_reason }) {
    this.text += delta.content ?? "";
    drafting.offsets.forEach((offset, i) => this.tokens.push({ offset, drafter: drafting.winners[i] ?? "target" }));
    this.steps = drafting.steps;
    this.lastTime = performance.now();
    this.first ??= { time: this.lastTime, tokens: this.tokens.length };
    this.ending = finish_reason;
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = 0;
    const log = $("log"), wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    const drafters = this.drafterOfEachUnit();
    this.answer.replaceChildren();
    renderMarkdown(this.answer, this.text, (parent, text, at) => {
      for (let start = 0, end = 0; start < text.length; start = end) {
        const drafter = drafters[at + start] ?? "target";
        while (end < text.length && (drafters[at + end] ?? "target") === drafter) end++;
        add(parent, "span", { textContent: text.slice(start, end) }).dataset.drafter = drafter;
      }
    });
    this.drawFigures();
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
  }

  drawFigures() {
    const parts = [`${this.tokens.length} tokens`], counts = new Map();
    if (this.rate) parts.push(`${this.rate.toFixed(1)} tokens/s`);
    // The end token counts too.
    const written = this.tokens.length + (this.ending === "stop" ? 1 : 0);
    if (this.steps) parts.push(`${(written / this.steps).toFixed(2)} tokens a step`);
    if (this.ending === "length") parts.push("cut off at the limit");
    if (this.ending === "stopped") parts.push("stopped");
    this.speed.textContent = parts.join(" · ");
    for (const { drafter } of this.tokens) counts.set(drafter, (counts.get(drafter) ?? 0) + 1);
    this.legend.replaceChildren();
    for (const [drafter, count] of [...counts].sort()) {
      add(this.legend, "span", { textContent: `${drafter}: ${count}` }).dataset.drafter = drafter;
    }
  }

  // A JavaScript string counts UTF-16 units.
  drafterOfEachUnit() {
    const drafters = [];
    let token = 0, offset = 0;
    for (const character of this.text) {
      while (this.tokens[token + 1]?.offset <= offset) token++;
      for (let unit = 0; unit < character.length; unit++) drafters.push(this.tokens[token]?.drafter);
      offset++;
    }
    return drafters;
  }

  async fill(body, signal) {
    try {
      for await (const chunk of chunksOf(body, signal)) chunk.choices.forEach((choice) => this.take(choice));
      if (!this.ending) throw new Error("the connection was lost");
    } finally {
      if (signal.aborted) this.ending = "stopped";
      if (this.ending || this.text) this.draw();
    }
  }
}

async function* chunksOf(body, signal) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw Object.assign(new Error("an API key has only visible ASCII characters"), { status: 401 });
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw Object.assign(new Error(refusal?.error?.message ?? `status ${response.status}`), { status: response.status });
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

const randomNumber = () => crypto.getRandomValues(new Uint32Array(1))[0];
// A secret of this page's own lets its turns share the server's cache and drafts, and nobody else.
const salt = crypto.getRandomValues(new Uint32Array(4)).join();

function requestFor(last) {
  const messages = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  for (const turn of turns.filter((turn) => turn === last || turn.lane.text)) {
    messages.push({ role: "user", content: turn.question });
    if (turn !== last) messages.push({ role: "assistant", content: turn.lane.text });
  }
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  return {
    messages,
    temperature: number("temperature"),
    max_tokens: number("limit"),
    cache_salt: salt,
    stream: true,
    stream_options: { include_drafting: true },
    split_reasoning: false,  // The offsets would otherwise not be those of the text.
  };
}

// They run in turn, since in one batch they would share each step. The seed makes them write the
// same text, and the salt keeps the trees from drafting it out of an earlier answer.
async function race(turn, lanes, request, signal) {
  const fair = { ...request, seed: randomNumber(), cache_salt: `${salt} ${randomNumber()}` };
  const trees = (turn.lane = new Lane(lanes, "With trees")), plain = new Lane(lanes, "Without trees");
  await trees.fill(fair, signal);
  await plain.fill({ ...fair, tree: "off" }, signal);
  const same = trees.text === plain.text ? "the same text" : "texts that differ";
  const ratio = trees.rate && plain.rate ? `Trees were ${(trees.rate / plain.rate).toFixed(2)} times as fast` : "Too short to time";
  add(turn.node, "p", { className: "verdict", textContent: `${ratio}, with ${same}.` });
}

async function answer(turn) {
  turn.node.replaceChildren();
  add(turn.node, "p", { className: "question", textContent: turn.question });
  const lanes = add(turn.node, "div", { className: "lanes" }), request = requestFor(turn);
  const { signal } = setRunning(new AbortController());
  $("log").scrollTop = $("log").scrollHeight;
  let failure = null;
  try {
    if ($("race").checked) await race(turn, lanes, request, signal);
    else await (turn.lane = new Lane(lanes)).fill(request, signal);
  } catch (error) {
    if (!signal.aborted) failure = error;
  }
  setRunning(null);
  if (failure) report(failure);
}

function setRunning(controller) {
  running = controller;
  // The button is about to go.
  if (document.activeElement?.form === $("composer")) $("message").focus();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("retry").disabled = Boolean(running) || !turns.length;
  $("log").ariaBusy = Boolean(running);
  Object.assign($("status"), { className: "", textContent: running ? "Writing…" : "" });
  return controller;
}

function report(error) {
  const needsKey = error.status === 401;
  const textContent = needsKey ? "This server needs its API key. Enter it, and press Enter." : `No answer: ${error.message}`;
  Object.assign($("status"), { className: "error", textContent });
  if (needsKey) {
    $("settings").open = true;
    $("key").select();
    $("key").focus();
  }
}

function retry() {
  if (!running && turns.length) answer(turns.at(-1));
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("message").value.trim();
  if (running || !question) return;
  $("message").value = "";
  turns.push({ question, node: add($("log"), "article") });
  answer(turns.at(-1));
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("key").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  $("settings").open = false;
  $("message").focus();
  if ($("status").className === "error") retry();
};
$("stop").onclick = () => running?.abort();
$("retry").onclick = retry;
$("clear").onclick = () => {
  running?.abort();
  turns.length = 0;
  $("log").replaceChildren();
  if (!running) setRunning(null);
  $("message").focus();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
// The key lasts for this tab alone.
$("key").value = sessionStorage.getItem("key") ?? "";
$("key").oninput = () => sessionStorage.setItem("key", $("key").value);
