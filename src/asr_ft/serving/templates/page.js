// The `js_on_load` script of the transcript component. Gradio provides `element` and `props`, and patches the DOM when
// `props.value` is assigned. The server renders the panels; this script adds the state that only the browser knows.

const STALL_TIMEOUT_MS = 30_000;
// The upload limit applies to the request body, which also has multipart headers.
const MULTIPART_OVERHEAD_BYTES = 1024;
const PROXY_ERROR_STATUSES = [502, 503, 504];
const INTERRUPTIONS = {
  stopped: { label: "Stopped", detail: "You stopped this run, so the transcript is incomplete." },
  disconnected: {
    label: "Disconnected",
    detail: "The connection to the server was lost. Check that the server is running, then press Transcribe.",
  },
};

// The displayed run, or null. Its `state` is "active", "finished", "stopped" or "disconnected".
let run = null;
let form = {};
let errorMessage = "";
// The player is outside the DOM, so that playback continues while the panels change.
const player = new Audio();
let playerKey = null;

function createParagraph(className, text) {
  return Object.assign(document.createElement("p"), { className, textContent: text });
}

function isRunStale() {
  return run !== null && run.body !== JSON.stringify(form);
}

function render() {
  const template = document.createElement("template");
  template.innerHTML = run?.html ?? "";
  const { content } = template;
  const interruption = INTERRUPTIONS[run?.state];
  if (interruption) {
    for (const panel of content.querySelectorAll("[data-state=queued], [data-state=running]")) {
      panel.dataset.state = run.state;
      panel.querySelector(".state").textContent = interruption.label;
      panel.querySelector(".detail").textContent = interruption.detail;
    }
  }
  const playerButton = [...content.querySelectorAll("button")].find((button) => button.dataset.key === playerKey);
  if (playerButton) {
    playerButton.parentElement.dataset.playback = player.paused ? "paused" : "playing";
    playerButton.ariaLabel = `${player.paused ? "Resume" : "Pause"} ${playerButton.textContent}`;
  }
  // Gradio matches nodes by index. These two containers always exist, so a segment's button keeps its focus.
  const notices = document.createElement("div");
  notices.append(...createNotices(interruption));
  props.value = `${notices.outerHTML}<div>${template.innerHTML}</div>`;
}

function createNotices(interruption) {
  const notices = [];
  if (errorMessage) {
    notices.push(Object.assign(createParagraph("error", errorMessage), { role: "alert" }));
  } else if (!run) {
    notices.push(createParagraph("muted", "Upload or record audio, then press Transcribe."));
  }
  if (run && !run.html) {
    const text = interruption ? `${interruption.label}. ${interruption.detail}` : `Reading ${form.upload.orig_name}…`;
    notices.push(Object.assign(createParagraph(interruption ? "warning" : "muted", text), { role: "status" }));
  } else if (isRunStale()) {
    notices.push(createParagraph("warning stale", "The settings have changed. Press Transcribe to apply them."));
  }
  return notices;
}

/** Cancel and remove the current run, and display `message` as an error unless it is empty. */
function discardRun(message = "") {
  run?.controller.abort();
  run = null;
  errorMessage = message;
  playerKey = null;
  player.pause();
  render();
}

/** Close the connection of `targetRun`, which makes the server cancel its jobs. Only the first call has an effect. */
function endRun(targetRun, state) {
  if (targetRun?.state === "active") {
    targetRun.state = state;
    targetRun.controller.abort();
    render();
  }
}

function updateForm(newForm) {
  const isNewUpload = newForm.upload?.path !== form.upload?.path;
  const wasRunStale = isRunStale();
  form = newForm;
  if (!isNewUpload) {
    if (isRunStale() !== wasRunStale) render();
    return;
  }
  const preview = document.getElementById("preview");
  preview.hidden = !form.upload;
  preview.src = form.upload ? `ui/audio?${new URLSearchParams({ path: form.upload.path })}` : "";
  discardRun();
}

async function startRun(newForm) {
  updateForm(newForm);
  if (!form.upload) return discardRun("Upload or record audio first.");
  discardRun();
  const newRun = { state: "active", body: JSON.stringify(form), controller: new AbortController() };
  run = newRun;
  render();
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch("ui/run", { method: "POST", headers, body: run.body, signal: run.controller.signal });
    if (response.ok) await readUpdates(newRun, response.body);
    else if (!PROXY_ERROR_STATUSES.includes(response.status)) discardRun(await readErrorMessage(response));
  } catch (error) {
    // `fetch` reports a network failure as a TypeError.
    if (!["AbortError", "TypeError"].includes(error.name)) throw error;
  } finally {
    endRun(newRun, "disconnected");
  }
}

async function readErrorMessage(response) {
  const contentType = response.headers.get("Content-Type") ?? "";
  if (contentType.startsWith("text/plain")) return response.text();
  const body = contentType.startsWith("application/json") ? await response.json() : {};
  return body.error?.message ?? `The server rejected the request with HTTP status ${response.status}.`;
}

async function readUpdates(targetRun, stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (targetRun.state === "active") {
    // The server sends keepalives, so a stall means that it is unreachable, although the connection is still open.
    const stallTimer = setTimeout(() => endRun(targetRun, "disconnected"), STALL_TIMEOUT_MS);
    const { done, value } = await reader.read().finally(() => clearTimeout(stallTimer));
    if (done || targetRun.controller.signal.aborted) return;
    const lines = value.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    const latestLine = lines.findLast(Boolean);
    if (latestLine) {
      const { html, isFinal } = JSON.parse(latestLine);
      targetRun.html = html;
      if (isFinal) targetRun.state = "finished";
      render();
    }
  }
}

function toggleSegment(event) {
  const button = event.target.closest("button[data-audio]");
  if (!button) return;
  if (button.dataset.key !== playerKey) {
    playerKey = button.dataset.key;
    player.src = button.dataset.audio;
  } else if (!player.paused) {
    return player.pause();
  }
  errorMessage = "";
  document.getElementById("preview").pause();
  // A failure also fires the `error` event, and an interruption by another click is not a failure.
  player.play().catch(() => {});
}

/** Reject an oversize file before Gradio uploads it. */
function rejectOversizeFile(event) {
  const file = (event.dataTransfer ?? event.target).files?.[0];
  if (!file || !event.target.closest("#upload") || file.size + MULTIPART_OVERHEAD_BYTES <= props.maxBytes) return;
  event.preventDefault();
  event.stopPropagation();
  // Gradio removes the highlight of its drop zone on this event.
  event.target.dispatchEvent(new DragEvent("dragleave", { bubbles: true }));
  const formatSize = (bytes) => `${Number((bytes / 1e6).toPrecision(3))} MB`;
  errorMessage =
    `${file.name} is ${formatSize(file.size)}, and an upload must be smaller than ${formatSize(props.maxBytes)}. ` +
    "Compress or split the file, or start the server with a larger --max_upload_mb.";
  render();
  requestAnimationFrame(() => element.scrollIntoView({ block: "nearest" }));
}

element.addEventListener("click", toggleSegment);
document.addEventListener("change", rejectOversizeFile, { capture: true });
document.addEventListener("drop", rejectOversizeFile, { capture: true });
// Only the preview is in the DOM, so this is its `play` event.
document.addEventListener("play", () => player.pause(), { capture: true });
player.addEventListener("play", render);
player.addEventListener("pause", render);
player.addEventListener("ended", () => {
  playerKey = null;
  render();
});
player.addEventListener("error", () => {
  playerKey = null;
  errorMessage = "The segment cannot be played. The server is unreachable, or it has deleted the upload.";
  render();
});

window.transcriptView = {
  player,
  startRun,
  updateForm,
  stopRun: () => endRun(run, "stopped"),
  isRunActive: () => run?.state === "active",
};
render();
