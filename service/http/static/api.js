// The HTTP API client. URLs are relative, so the page also works under a reverse proxy's path prefix.

const MAX_OVERLOAD_RETRIES = 5;
const HEALTH_TIMEOUT_MS = 3000;
const API_KEY_STORAGE_KEY = "deformserve-key";

let apiKey = sessionStorage.getItem(API_KEY_STORAGE_KEY) ?? "";

export class UnauthorizedError extends Error {}

/** Sets the API key for later requests, and stores it for this browser tab only. */
export function setApiKey(text) {
  apiKey = text.trim();
  sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
}

/** Returns the response and its complete body. `fetch` has one error for every network failure, so this finds the cause. */
async function fetchBody(path, request) {
  try {
    const response = await fetch(path, request);
    return { response, body: await response.blob() };
  } catch {
    request.signal?.throwIfAborted();
    const signal = AbortSignal.timeout(HEALTH_TIMEOUT_MS);
    const isHealthy = await fetch("healthz", { cache: "no-store", signal }).then(({ ok }) => ok, () => false);
    throw new Error(isHealthy
      ? "the service is running, but the connection closed before its response arrived."
      : "the service did not respond. Check that it is running.");
  }
}

const parseJson = async (body) => JSON.parse(await body.text());

/** Returns the response body as a Blob. It retries after a 429, and throws for any other error status. */
async function sendRequest(path, request = {}, remainingRetries = MAX_OVERLOAD_RETRIES) {
  const headers = { ...request.headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const { response, body } = await fetchBody(path, { ...request, headers });
  if (response.ok) return body;
  if (response.status === 429 && remainingRetries > 0) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * (Number(response.headers.get("Retry-After")) || 1)));
    return sendRequest(path, request, remainingRetries - 1);
  }
  if (response.status === 401) throw new UnauthorizedError(apiKey ? "Invalid API key." : "");
  const errorResponse = await parseJson(body).catch(() => null);
  throw new Error(errorResponse?.error?.message ?? `the service responded with status ${response.status}.`);
}

function buildDetectPath(query) {
  return `v1/detect?${new URLSearchParams(query)}`.replaceAll("%2C", ",");
}

function postImage(file, query, mediaType, signal) {
  // Multipart, so that the service does not parse a JSON file as a JSON request body.
  const body = new FormData();
  body.append("file", file);
  return sendRequest(buildDetectPath(query), { method: "POST", body, headers: { Accept: mediaType }, signal });
}

export async function fetchModelInfo() {
  return (await parseJson(await sendRequest("v1/models"))).models[0];
}

/** Returns the result for `file`, with the model's digest, and with its overlay as a data URL. */
export async function fetchResult(file, query, signal) {
  const { digest, results } = await parseJson(await postImage(file, query, "application/json", signal));
  return { ...results[0], digest, overlay: `data:image/jpeg;base64,${results[0].overlay}` };
}

/** Returns the overlay of `file` as a PNG Blob. */
export function fetchPng(file, query, signal) {
  return postImage(file, query, "image/png", signal);
}

function quoteShellArgument(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

export function buildOutputFilename(file, query) {
  return `${file.name.replace(/\.[^.]*$/, "")}.${query.view}.png`;
}

/** Returns the command that saves the same PNG as `fetchPng`. It reads the API key from an environment variable. */
export function buildCurlCommand(file, query) {
  // curl interprets the filename "-" as standard input or output.
  const escapeLeadingDash = (filename) => (filename.startsWith("-") ? `./${filename}` : filename);
  return [
    // By default curl saves the body of an error or a redirect as the PNG, and exits with status 0.
    "curl --fail -L --max-redirs 0 -H 'Accept: image/png'",
    ...(apiKey ? ['-H "Authorization: Bearer $DEFORMSERVE_API_KEY"'] : []),
    `--data-binary ${quoteShellArgument(`@${escapeLeadingDash(file.name)}`)}`,
    quoteShellArgument(new URL(buildDetectPath(query), location.origin + location.pathname).href),
    `-o ${quoteShellArgument(escapeLeadingDash(buildOutputFilename(file, query)))}`,
  ].join(" ");
}
