// Runs the page's requests, and shows their progress and errors.

import { getById } from "./dom.js";
import { UnauthorizedError, setApiKey } from "./api.js";

/** The AbortController of each running task, by name. */
const abortControllers = new Map();
/** The callback that restarts each task that received a 401, by name. */
const retryCallbacks = new Map();

function showError(message) {
  getById("error-message").textContent = message;
  getById("error-message").hidden = !message;
}

export const isTaskRunning = (name) => abortControllers.has(name);

export function cancelTask(name) {
  abortControllers.get(name)?.abort();
  abortControllers.delete(name);
  retryCallbacks.delete(name);
  document.body.ariaBusy = abortControllers.size > 0;
}

/**
 * Runs `task(signal)`. It cancels only the earlier task with the same `name`, so a click cannot cancel an upload.
 * An error is shown after `errorPrefix`. After a 401, `retry` is called when the user submits a key.
 */
export async function runTask(name, task, { retry, errorPrefix }) {
  cancelTask(name);
  const controller = new AbortController();
  abortControllers.set(name, controller);
  document.body.ariaBusy = true;
  showError("");
  try {
    await task(controller.signal);
  } catch (error) {
    if (controller.signal.aborted) return;
    if (error instanceof UnauthorizedError) {
      showError(error.message);
      retryCallbacks.set(name, retry);
      getById("api-key-form").hidden = false;
      getById("api-key").focus();
    } else {
      showError(errorPrefix + error.message);
    }
  } finally {
    if (abortControllers.get(name) === controller) abortControllers.delete(name);
    document.body.ariaBusy = abortControllers.size > 0;
  }
}

getById("api-key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(getById("api-key").value);
  event.target.reset();
  event.target.hidden = true;
  getById("open-button").focus();
  for (const retry of [...retryCallbacks.values()]) retry();
});
