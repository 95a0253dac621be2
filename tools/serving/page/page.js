// Ties the chat to the page's controls and to the browser's storage.

const $ = (id) => document.getElementById(id);
const FIELDS = ["message", "system", "temperature", "limit", "colour", "race"].map($);
const SAVE_MILLISECONDS = 1000, NEAR_END = 60;

const server = new Server(() => $("key").value.trim());
const imageStore = new ImageStore(() => redraw());
const chat = new Chat(server, imageStore, () => {
  saveTimer ||= setTimeout(saveChat, chat.running ? SAVE_MILLISECONDS : 0);
  redraw();
});
let saveTimer = 0, frame = 0;
let looks = new WeakMap();  // Each lane's parsed Markdown, and whether it is shown raw.
let views = new WeakMap();  // Each turn's description, so that only those that change are made again.
let isQueued = false;  // Whether the box's message goes out when the answer ends.
let attached = [];  // The images that go with the box's message.
let attaching = null;  // While files are being read, this promises whether all of them were attached.
let follows = true, followedTo = 0;  // The view follows an answer until the user scrolls away.

// Storage. It may be full, or forbidden.

function stored(name, value, storage = "localStorage") {
  try {
    if (value === undefined) return JSON.parse(window[storage].getItem(`specc ${name}`));
    window[storage].setItem(`specc ${name}`, JSON.stringify(value));
  } catch {
    if (value !== undefined) say("This browser cannot save the chat, so a reload would lose it.", "error");
  }
  return null;
}

function saveChat() {
  saveTimer = clearTimeout(saveTimer);
  stored("chat", chat);
}

function loadChat() {
  const saved = stored("chat");
  if (saved) chat.merge(saved);
  redraw();
}

const propertyOf = (field) => (field.type === "checkbox" ? "checked" : "value");

function setField(field, value) {
  field[propertyOf(field)] = value;
  stored(field.id, value);
}

// Images

function setAttached(images) {
  stored("attached", (attached = images));
  redraw();
}

function saveImage(id, url) {
  return imageStore.put(id, url).catch(() => say("This browser cannot save the image, so a reload would lose it.", "error"));
}

function dropUnusedImages() {
  const used = [...attached, ...chat.turns.flatMap((turn) => turn.images ?? [])];
  imageStore.keepOnly(used.map(({ id }) => id));
}

async function attachEach(files) {
  const problems = [];
  say("");
  for (const file of files) {
    try {
      const url = await readImage(file, await Promise.all(attached.map(({ id }) => imageStore.get(id))));
      const id = randomNumbers(4).join("-"), saving = saveImage(id, url);
      setAttached([...attached, { id, name: file.name || "Image" }]);
      await saving;
    } catch (error) {
      problems.push(`${file.name} is not attached: ${error.message}.`);
    }
  }
  const others = problems.length > 1 ? ` ${counted(problems.length - 1, "other file")} could not be attached either.` : "";
  if (problems.length) say(problems[0] + others, "error");
  else if (!$("status").className) say(`${counted(attached.length, "image")} attached.`, "unseen");
  return !problems.length;
}

// Files wait for those that came before, so that they keep their order and the limits hold.
function attach([...files]) {
  const own = (attaching = Promise.resolve(attaching).then(() => attachEach(files)).finally(() => {
    if (attaching === own) attaching = null;
  }));
  $("message").focus();
}

// Drawing

function looksOf(lane) {
  if (!looks.has(lane)) {
    const own = { isRaw: false, version: 0 };
    own.markdown = new Markdown(server, () => redraw(own));
    looks.set(lane, own);
  }
  return looks.get(lane);
}

function redraw(changedLooks) {
  if (changedLooks) changedLooks.version++;
  frame ||= requestAnimationFrame(draw);
}

function viewOf(turn, isLast) {
  const isRunning = turn === chat.running?.turn;
  const urls = (turn.images ?? []).map(({ id }) => imageStore.peek(id));
  const key = [turn.revision, isRunning, isLast, ...urls.map((url) => typeof url), ...turn.lanes.map((lane) => looksOf(lane).version)].join();
  if (views.get(turn)?.key !== key) views.set(turn, { key, view: turnView(turn, { isRunning, isLast, looks: looksOf, urls }) });
  return views.get(turn).view;
}

function draw() {
  const turns = chat.shown, log = $("log"), selection = getSelection();
  frame = 0;
  patch(log, turns.map((turn) => viewOf(turn, turn === turns.at(-1))));
  patch($("attached"), attached.map((image) => attachedView(image, imageStore.peek(image.id))));
  $("attached").hidden = !attached.length;
  // A button that is about to go would take the keyboard's focus with it.
  if (document.activeElement === $(chat.running ? "retry" : "stop")) $("message").focus();
  $("stop").hidden = !chat.running;
  $("retry").hidden = Boolean(chat.running);
  $("retry").disabled = !turns.length;
  if (!follows || (!selection.isCollapsed && log.contains(selection.anchorNode))) return;
  // In a race, the second answer may be written far above the end of the first.
  const writing = log.querySelector("[aria-busy=true]");
  if (writing) log.scrollTop += writing.getBoundingClientRect().bottom - log.getBoundingClientRect().bottom;
  else log.scrollTop = log.scrollHeight;
  followedTo = log.scrollTop;
}

function say(text, kind = "") {
  Object.assign($("status"), { textContent: text, className: kind });
}

// Asking

function settings() {
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  if (number("limit") !== null) setField($("limit"), Math.max(Math.round(number("limit")), 1));
  return { system: $("system").value.trim(), temperature: number("temperature"), limit: number("limit"), isRace: $("race").checked };
}

async function answer(turn) {
  follows = true;
  say("Writing…");
  const { question, images = [] } = turn, answering = chat.answer(turn, settings());
  saveChat();
  const failure = await answering, wasQueued = isQueued;
  saveChat();
  isQueued = false;
  if (turn.isWithdrawn) {
    setField($("message"), [question, $("message").value].filter(Boolean).join("\n\n"));
    setAttached([...images, ...attached]);
    const reason = failure.isTooLong ? `Even without the earlier turns, ${failure.message.replace(/^.*?: /, "")}` : `The server refused it: ${failure.message}`;
    say(`Your message is back in the box. ${reason}.`, "error");
  } else if (failure) {
    say(problemOf(turn, true), "unseen");  // The turn shows it, and this reads it out.
  } else if (!$("status").className) {
    say("");
  }
  if (failure?.status === 401) {
    $("settings").open = true;
    $("key").select();
    $("key").focus();
  }
  if (wasQueued && !failure) send();
}

function send() {
  const question = $("message").value;
  if (attaching) {
    attaching.then((isWhole) => isWhole && send());
    return;
  }
  if (!question.trim() && !attached.length) return;
  if (chat.running) {
    isQueued = true;
    say("Your message will be sent when this answer ends. Esc stops the answer.");
    return;
  }
  answer(chat.add(question, attached));
  // Another tab, which knew nothing of this draft, may have dropped them from the storage.
  for (const { id } of attached) imageStore.get(id).then((url) => url && saveImage(id, url));
  setField($("message"), "");
  setAttached([]);
}

function retry() {
  if (!chat.running && chat.shown.length) answer(chat.shown.at(-1));
}

function clear() {
  isQueued = false;
  chat.clear();
  saveChat();
  dropUnusedImages();
  say("");
  $("message").focus();
}

// The newer interface exists only on loopback and over HTTPS.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const give = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", give, { once: true });
  document.execCommand("copy");
}

// The controls

const onEnter = (act) => (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  act();
};
// The second click of a double click would land on whichever button has taken the first one's place.
const onSingleClick = (act) => (event) => event.detail < 2 && act();

$("send").onclick = onSingleClick(send);
$("retry").onclick = onSingleClick(retry);
$("stop").onclick = onSingleClick(() => chat.stop());
$("clear").onclick = clear;
$("forget").onclick = () => {
  for (const field of FIELDS) setField(field, field.type === "checkbox" ? field.defaultChecked : field.defaultValue);
  stored("key", ($("key").value = ""), "sessionStorage");
  setAttached([]);
  clear();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";  // The same file may be chosen again.
};
$("attached").onclick = ({ target }) => {
  const removed = attached.find(({ id }) => id === target.dataset.image);
  if (!removed) return;
  setAttached(attached.filter((image) => image !== removed));
  dropUnusedImages();
  say(`${removed.name} is removed.`, "unseen");
  $("message").focus();
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Office programs add a picture of the text that was copied.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();  // The browser would otherwise leave the page to show the file.
  document.body.classList.toggle("dropping", Boolean(IMAGE_LIMITS));
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
$("message").onkeydown = onEnter(send);
$("key").oninput = () => stored("key", $("key").value, "sessionStorage");  // It lasts for this tab alone.
$("key").onchange = () => {  // Answers that could not be parsed without it get another try.
  looks = new WeakMap();
  views = new WeakMap();
  redraw();
};
$("key").onkeydown = onEnter(() => {
  $("settings").open = false;
  $("message").focus();
  if (chat.shown.at(-1)?.problem?.status === 401) retry();
});
$("log").onclick = ({ target }) => {
  const { action } = target.dataset;
  if (!action) return;
  const turn = chat.turns.find(({ id }) => id === Number(target.closest("article").dataset.turn));
  const lane = turn.lanes[target.closest(".lane").dataset.lane];
  if (action === "raw") {
    looksOf(lane).isRaw = !looksOf(lane).isRaw;
    redraw(looksOf(lane));
  } else {
    const text = action === "copy" ? lane.text : target.closest(".code").querySelector("pre").textContent;
    copy(text).then(() => say("Copied."), () => say("The browser has refused to copy it.", "error"));
  }
};
$("log").onscroll = ({ target: log }) => {
  if (Math.abs(log.scrollTop - followedTo) > 1) follows = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END;
};
document.onkeydown = (event) => {
  if (event.key === "Escape") chat.stop();
};
onstorage = ({ key }) => {
  if (key === "specc chat") loadChat();
};
onpagehide = () => {
  if (saveTimer) saveChat();
};

for (const field of FIELDS) {
  field[propertyOf(field)] = stored(field.id) ?? field[propertyOf(field)];
  field.oninput = () => stored(field.id, field[propertyOf(field)]);
}
$("key").value = stored("key", undefined, "sessionStorage") ?? "";
$("attach").hidden = !IMAGE_LIMITS;
$("files").accept = IMAGE_TYPES.join();
attached = stored("attached") ?? [];
loadChat();
