// Describes how a turn looks. It changes nothing.

const LEAST_RACE_TOKENS = 32;  // A shorter answer takes too few steps to time.
const COPYING = ["lookup", "suffix"], MUCH_COPYING = 0.25;
const SOURCES = {
  lookup: "copied from this chat",
  suffix: "copied from an earlier answer",
  recycling: "guessed from the model's earlier choices",
  target: "written by the model itself",
};

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const rateOf = (lane) => (lane.seconds > 0 ? lane.timed / lane.seconds : 0);
const tokensBy = (lane, drafters) => lane.tokens.filter(([, drafter]) => drafters.includes(drafter)).length;
const note = (text, kind = "note") => text && element("p", { class: kind }, text);
const button = (action, label, attributes) => element("button", { type: "button", "data-action": action, ...attributes }, label);

// `url` is undefined while the image loads, and null if the browser has lost it.
function imageView({ name }, url, ...more) {
  const problem = !IMAGE_LIMITS ? "this model cannot see images" : url === null && "this browser no longer has it";
  const shown = problem ? note(`${name} is left out: ${problem}.`) : element("img", { src: url, alt: name, title: name });
  return element("li", {}, shown, ...more);
}

const attachedView = (image, url) => imageView(image, url,
  button("remove", "×", { "data-image": image.id, "aria-label": `Remove ${image.name}`, title: "Remove" }));

// `looks(lane)` gives a lane's `markdown`, and whether it `isRaw`. `urls` are those of the turn's images.
function turnView(turn, { isRunning, isLast, looks, urls }) {
  const hasLanes = turn.lanes.length > 0;
  return element("article", { "data-turn": turn.id },
    urls.length > 0 && element("ul", { class: "images", "aria-label": "Images" }, ...turn.images.map((image, i) => imageView(image, urls[i]))),
    element("p", { class: "question" }, turn.question),
    note(turn.leftOut > 0 && `The context is full, so the model did not see the first ${counted(turn.leftOut, "turn")} of this chat.`),
    element("div", { class: "lanes" }, ...turn.lanes.map((lane, index) => {
      const title = turn.isRace && ["With trees", "Without trees"][index];
      return laneView(lane, index, title, isRunning && !lane.ending, looks(lane));
    })),
    note(turn.lanes[1] && verdictOf(...turn.lanes), "verdict"),
    note(!isRunning && (turn.problem || !hasLanes) && problemOf(turn, isLast), turn.problem ? "error" : "note"),
  );
}

function problemOf({ problem, lanes }, isLast) {
  const remedy = (words) => (isLast ? ` ${words}` : "");
  const what = !lanes.length ? "Not answered" : lanes.at(-1).ending === "broken" ? "Broken off" : "No new answer";
  if (!problem) return `${what}.${remedy("Press Retry, or send another message, and the model will see both.")}`;
  if (problem.status === 401) {
    const cause = problem.hadKey ? "the server refused the API key" : "the server needs an API key";
    return `${what}: ${cause}.${remedy("Enter it in the settings, and press Enter.")}`;
  }
  if (problem.status) return `${what}: ${problem.message}.`;
  return `${what}: the server cannot be reached.${remedy("Check that it is running, and press Retry.")}`;
}

function laneView(lane, index, title, isWriting, { markdown, isRaw }) {
  const blocks = isRaw ? null : markdown.of(lane.text), colour = colouring(lane);
  const drawn = blocks?.map(({ block, base }) => markdownView(block, (text, at) => colour(text, base + at)));
  const summary = isWriting && !lane.text ? "Thinking…" : "Thinking";
  return element("section", { class: "lane", "data-lane": index, "aria-busy": isWriting },
    title && element("h2", {}, title),
    lane.thinking && element("details", { class: "thinking" }, element("summary", {}, summary), element("p", {}, lane.thinking)),
    element("div", { class: isRaw ? "answer raw" : "answer" }, ...(drawn ?? [element("p", {}, ...colour(lane.text, 0))])),
    element("footer", {},
      element("p", { class: "speed" }, figuresOf(lane, isWriting)),
      button("copy", "Copy", { "aria-label": "Copy the answer" }),
      button("raw", "Raw", { "aria-pressed": isRaw, title: "Show the text exactly as the model wrote it" }),
    ),
    index === 0 && legendView(lane),
  );
}

function markdownView({ tag, attributes, children }, colour) {
  const inner = children.flatMap((child) => (child.tag ? markdownView(child, colour) : colour(child.text, child.at)));
  if (tag !== "pre") return element(tag, tag === "table" ? { tabindex: 0 } : attributes, ...inner);
  const bar = element("header", {}, element("span", {}, attributes.title), button("copy-code", "Copy", { "aria-label": "Copy the code" }));
  return element("div", { class: "code" }, bar, element("pre", { tabindex: 0 }, ...inner));
}

// Returns a function that cuts a piece of the text where its drafter changes.
function colouring({ tokens, textStart }) {
  return (text, at) => {
    const runs = [];
    let offset = textStart + at, token = Math.max(tokens.findLastIndex(([start]) => start <= offset), 0);
    for (const character of text) {
      while (tokens[token + 1]?.[0] <= offset) token++;
      const drafter = tokens[token]?.[1] ?? "target";
      if (runs.at(-1)?.drafter !== drafter) runs.push({ drafter, text: "" });
      runs.at(-1).text += character;
      offset++;
    }
    return runs.map((run) => element("span", { "data-drafter": run.drafter }, run.text));
  };
}

function figuresOf(lane, isWriting) {
  const count = lane.tokens.length, written = count + (lane.ending === "stop" ? 1 : 0);  // The end token takes a step too.
  const endings = {
    stop: null,
    length: count >= (lane.limit ?? Infinity) ? "cut off at “Most tokens”, in the settings" : "cut off because the context is full",
    stopped: "stopped",
    broken: "broken off",
  };
  return [
    counted(count, "token"),
    rateOf(lane) && `${rateOf(lane).toFixed(1)} tokens/s`,
    lane.steps && `${(written / lane.steps).toFixed(2)} tokens a step`,
    !isWriting && endings[lane.ending ?? "broken"],
  ].filter(Boolean).join(" · ");
}

function legendView(lane) {
  const all = lane.tokens.length, drafters = [...new Set(lane.tokens.map(([, drafter]) => drafter))].sort();
  const models = drafters.filter((drafter) => !SOURCES[drafter]);
  const label = (drafter) => SOURCES[drafter] ?? `guessed by ${models.length > 1 ? drafter : "a small draft model"}`;
  return element("div", { class: "legend" },
    note(`Of ${counted(all, "token")}, ${all - tokensBy(lane, ["target"])} came from guesses, shown in colour. The model checks many guesses in one step, and keeps only what it would have written itself.`),
    element("ul", {}, ...drafters.map((drafter) => element("li", { "data-drafter": drafter }, `${tokensBy(lane, [drafter])} ${label(drafter)}`))),
  );
}

function verdictOf(trees, plain) {
  if (![trees, plain].every((lane) => ["stop", "length"].includes(lane.ending))) return null;
  const same = trees.text === plain.text && trees.thinking === plain.thinking ? "the same text" : "texts that differ";
  const count = trees.tokens.length, copied = tokensBy(trees, COPYING);
  if (count < LEAST_RACE_TOKENS || !rateOf(trees) || !rateOf(plain)) return `Too short to time, with ${same}. Ask for a longer answer.`;
  const copying = ` But ${copied} of the ${count} tokens were copied from this chat, and new text gains less.`;
  return `Trees were ${(rateOf(trees) / rateOf(plain)).toFixed(2)} times as fast, with ${same}.${copied >= MUCH_COPYING * count ? copying : ""}`;
}
