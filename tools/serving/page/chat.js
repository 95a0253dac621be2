// The chat's state, and how a turn gets its answer. It is plain data, and knows nothing of the page.

const ANSWERS_SHARE = 4;  // Old turns make way until the answer has its limit, or this part of the context.
const randomNumbers = (count) => crypto.getRandomValues(new Uint32Array(count));

// One answer. A race has two. Each token is its offset in code points, and its drafter.
function newLane(limit) {
  return { text: "", thinking: "", textStart: 0, tokens: [], steps: 0, timed: 0, seconds: 0, limit, ending: null };
}

const hasOutput = (lane) => Boolean(lane?.text || lane?.thinking);

class Chat {
  // A turn has an `id`, which is its time; a `revision`; its `question`; any `images`; its `lanes`;
  // whether it `isRace`; how many turns were `leftOut`; the `problem` that its last try had; and
  // whether it `isWithdrawn`, because it has gone back to the message box.
  turns = [];
  clearedAt = 0;
  salt = randomNumbers(4).join();  // This secret lets the turns share the server's cache, and nobody else.
  running = null;  // The `turn` that is being answered, and its `controller`.

  constructor(server, imageStore, changed) {
    Object.assign(this, { server, imageStore, changed });
  }

  get shown() {
    return this.turns.filter((turn) => !turn.isWithdrawn);
  }

  toJSON() {
    return { turns: this.turns, clearedAt: this.clearedAt, salt: this.salt };
  }

  // Takes in a saved chat, which another tab may have changed meanwhile. Neither loses a turn.
  merge({ turns, clearedAt, salt }) {
    const byId = new Map(this.turns.map((turn) => [turn.id, turn]));
    for (const turn of turns) {
      const own = byId.get(turn.id);
      if (!own || (own !== this.running?.turn && turn.revision > own.revision)) byId.set(turn.id, turn);
    }
    if (clearedAt >= this.clearedAt) Object.assign(this, { clearedAt, salt });
    this.turns = [...byId.values()].filter((turn) => turn.id > this.clearedAt).sort((a, b) => a.id - b.id);
    if (this.running && !this.turns.includes(this.running.turn)) this.stop();
  }

  clear() {
    this.stop();
    Object.assign(this, { clearedAt: this.nextId(), turns: [], salt: randomNumbers(4).join() });
    this.changed();
  }

  stop() {
    this.running?.controller.abort();
  }

  add(question, images) {
    const turn = { id: this.nextId(), revision: 0, question, images, lanes: [], isRace: false, leftOut: 0, problem: null };
    this.turns.push(turn);
    return turn;
  }

  nextId() {
    return Math.max(Date.now(), (this.turns.at(-1)?.id ?? this.clearedAt) + 1);
  }

  update(turn, fields) {
    Object.assign(turn, fields, { revision: turn.revision + 1 });
    this.changed();
  }

  // Answers the turn, and returns the error if that fails. An earlier answer then stays.
  async answer(turn, settings) {
    const { lanes, isRace, leftOut } = turn, controller = new AbortController(), { signal } = controller;
    this.running = { turn, controller };
    this.update(turn, { problem: null });
    let failure = null;
    try {
      await this.write(turn, settings, signal);
    } catch (error) {
      if (!signal.aborted) failure = error;
    }
    this.running = null;
    const isWhole = turn.lanes[0]?.ending && turn.lanes[0].ending !== "broken";
    const earlier = failure && !isWhole && hasOutput(lanes[0]) ? { lanes, isRace, leftOut } : {};
    const problem = failure && { status: failure.status, message: failure.message, hadKey: Boolean(this.server.key()) };
    // An image that the server refuses would fail every later turn too.
    const isRefused = failure?.isTooLong || (failure?.status === 400 && turn.images?.length);
    const withdrawal = isRefused && !lanes.length ? { isWithdrawn: true, question: "", images: [] } : {};
    this.update(turn, { ...earlier, problem, ...withdrawal });
    return failure;
  }

  async write(turn, settings, signal) {
    const { messages, leftOut } = await this.fitted(turn, settings, signal);
    const request = { messages, temperature: settings.temperature, max_tokens: settings.limit, cache_salt: this.salt };
    const first = newLane(settings.limit), fields = { lanes: [first], isRace: settings.isRace, leftOut };
    if (!settings.isRace) return this.fill(turn, first, fields, request, signal);
    // They run in turn, since in one batch they would share each step. The seed makes them write the
    // same text, and the salt keeps the trees from drafting it out of another chat.
    const [seed, salt] = randomNumbers(2), second = newLane(settings.limit);
    const fair = { ...request, seed, cache_salt: `${this.salt} ${salt}` };
    await this.fill(turn, first, fields, fair, signal);
    this.update(turn, { lanes: [first, second] });
    await this.fill(turn, second, {}, { ...fair, tree: "off" }, signal);
  }

  // Leaves out the images that the browser has lost, and all if the model cannot see.
  async contentOf({ question, images = [] }) {
    const urls = IMAGE_LIMITS ? await Promise.all(images.map(({ id }) => this.imageStore.get(id))) : [];
    const parts = urls.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
    return parts.length ? [...parts, { type: "text", text: question }] : question;
  }

  // Returns the messages for a turn, with as many earlier turns as leave room for its answer.
  async fitted(turn, { system, limit }, signal) {
    const earlier = this.shown.filter((each) => each.id < turn.id);
    const contents = await Promise.all([...earlier, turn].map((each) => this.contentOf(each)));
    const messagesFrom = (first) => [
      ...(system ? [{ role: "system", content: system }] : []),
      // A question that got no answer is asked again, so the model sees all that the page shows.
      ...earlier.slice(first).flatMap(({ lanes: [lane] }, index) => [
        { role: "user", content: contents[first + index] },
        ...(lane?.text ? [{ role: "assistant", content: lane.text, reasoning_content: lane.thinking }] : []),
      ]),
      { role: "user", content: contents.at(-1) },
    ];
    let low = 0, high = earlier.length;
    for (let first = 0; low < high; first = (low + high) >> 1) {
      const { room, context } = await this.server.roomAfter(messagesFrom(first), signal);
      if (room >= Math.min(limit ?? Infinity, context / ANSWERS_SHARE)) high = first;
      else low = first + 1;
    }
    return { messages: messagesFrom(low), leftOut: low };
  }

  // Streams an answer into the lane. The turn gets `fields` only once there is something to show.
  async fill(turn, lane, fields, request, signal) {
    let firstTime = null;
    try {
      for await (const { delta, drafting, finish_reason } of this.server.answer(request, signal)) {
        lane.text += delta.content ?? "";
        lane.thinking += delta.reasoning_content ?? "";
        lane.tokens.push(...drafting.offsets.map((offset, i) => [offset, drafting.winners[i] ?? "target"]));
        // The speed counts from the first token on, so it leaves out the prefill.
        if (firstTime) lane.timed += drafting.offsets.length;
        firstTime ??= performance.now();
        const seconds = (performance.now() - firstTime) / 1000;
        Object.assign(lane, { seconds, steps: drafting.steps, textStart: drafting.text_start, ending: finish_reason });
        if (hasOutput(lane) || lane.ending) this.update(turn, fields);
      }
    } finally {
      lane.ending ??= signal.aborted ? "stopped" : "broken";
    }
  }
}
