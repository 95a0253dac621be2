// The images of the chat and of the message box. One photo would fill localStorage, so a turn holds
// only each image's `id` and `name`, and the data is in IndexedDB.

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const TEXT_BYTES = 1 << 20;  // A message's images leave this much of a request for its text.
const mebibytes = (bytes) => `${Math.floor(bytes / 2 ** 20)} MiB`;

// Waits for a request of IndexedDB, or for a FileReader.
const resultOf = (request, event = "onsuccess") => new Promise((resolve, reject) => {
  request[event] = () => resolve(request.result);
  request.onerror = request.onabort = () => reject(request.error);
});

// Returns the file as a data: URL. `others` are those of the message's other images.
async function readImage(file, others) {
  if (!IMAGE_LIMITS) throw new Error("this model cannot see images");
  const { bytes, pixels, count, body } = IMAGE_LIMITS;
  if (others.length >= count) throw new Error(`a message takes at most ${count} images`);
  if (!IMAGE_TYPES.includes(file.type)) throw new Error("it is not a PNG, JPEG, WebP or GIF image");
  if (file.size > bytes) throw new Error(`it is larger than ${mebibytes(bytes)}`);
  const reader = new FileReader(), image = new Image();
  try {
    reader.readAsDataURL(file);
    const src = await resultOf(reader, "onload");
    await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src }));
  } catch {
    throw new Error("it cannot be read as an image");
  }
  if (image.naturalWidth * image.naturalHeight > pixels) throw new Error(`it has more than ${pixels.toLocaleString("en")} pixels`);
  const urls = [...others, reader.result], room = body - TEXT_BYTES;
  if (urls.reduce((sum, url) => sum + (url?.length ?? 0), 0) > room) {
    throw new Error(`a message's images take at most ${mebibytes(room * 3 / 4)} together`);  // Base64 adds a third.
  }
  return reader.result;
}

class ImageStore {
  urls = new Map();  // Each id's data: URL, or null if the browser has lost it.
  loading = new Map();

  constructor(changed) {
    this.changed = changed;
  }

  // Runs `act` in one transaction, and returns the result of its request once that is saved.
  async transact(mode, act) {
    if (!this.database) {
      const opening = indexedDB.open("specc");
      opening.onupgradeneeded = () => opening.result.createObjectStore("images");
      this.database = resultOf(opening);
    }
    const transaction = (await this.database).transaction("images", mode);
    const request = act(transaction.objectStore("images"));
    await resultOf(transaction, "oncomplete");
    return request.result;
  }

  // Throws if the browser cannot save it. This tab still has it then.
  async put(id, url) {
    this.urls.set(id, url);
    await this.transact("readwrite", (store) => store.put(url, id));
  }

  async get(id) {
    if (!this.urls.has(id) && !this.loading.has(id)) this.loading.set(id, this.load(id));
    await this.loading.get(id);
    return this.urls.get(id);
  }

  async load(id) {
    this.urls.set(id, await this.transact("readonly", (store) => store.get(id)).catch(() => null) ?? null);
    this.loading.delete(id);
    this.changed();
  }

  // Returns undefined while the image loads.
  peek(id) {
    this.get(id);
    return this.urls.get(id);
  }

  async keepOnly(ids) {
    const others = (all) => [...all].filter((id) => !ids.includes(id));
    for (const id of others(this.urls.keys())) this.urls.delete(id);
    await this.transact("readwrite", (store) => {
      const keys = store.getAllKeys();
      keys.onsuccess = () => others(keys.result).forEach((id) => store.delete(id));
      return keys;
    }).catch(() => {});  // A browser that forbids storage has saved none.
  }
}
