// The review page's label store: sends each edit to the server, and polls it for everyone's changes.
{
  const IMAGE_CACHE_SIZE = 12;
  const POLL_INTERVAL_MS = { adapting: 300, idle: 1500 };
  const STOPPED_MESSAGE =
    "This review has ended, and the answers that it accepted are saved. If you have started it again, " +
    "close this tab and open the new address from the terminal. Otherwise, run the same command to continue.";
  const imageCache = new Map(); // From row to image element, least recently used first.
  // The mode, and the undo stack of each, persist across reloads.
  const tab = JSON.parse(sessionStorage.getItem(location.pathname)) ?? { mode: "single", single: [], grid: [], sample: [] };
  let state = null;
  let controller = null;
  let grid = null;
  let pollTimer = null;
  let sectionsVersion = null;

  async function sendRequest(url, body) {
    const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    const response = await fetch(url, options).catch(() => null);
    if (!response || response.status === 403) {
      showError(STOPPED_MESSAGE);
      throw Object.assign(new Error("That did not go through, as this review has ended."), { hasEnded: true });
    }
    if (response.status === 409) await refreshState();
    if (!response.ok) throw Object.assign(new Error(await response.text()), { isStale: response.status === 409 });
    return response;
  }

  const fetchJson = async (url, body) => (await sendRequest(url, body)).json();

  const store = {
    get history() {
      return tab[tab.mode];
    },
    get isSampling() {
      return tab.mode === "sample";
    },
    // After a grid, the panel asks for the classes of the images that were marked wrong.
    get queue() {
      if (tab.mode === "grid") return state.queue.filter(({ row }) => state.rejectedRows.includes(row));
      return store.isSampling ? state.sampleQueue : state.queue;
    },
    getPrediction: (row) => fetchJson(`predictions/${row}`),
    loadImage(row) {
      if (!state.hasImages) return null;
      const image = imageCache.get(row) ?? createElement("img", { src: `images/${row}` });
      imageCache.delete(row);
      imageCache.set(row, image);
      if (imageCache.size > IMAGE_CACHE_SIZE) imageCache.delete(imageCache.keys().next().value);
      return image.cloneNode();
    },
    async applyEdit({ changes, skipped, rejected, isSample }) {
      applyState(await fetchJson("labels", { changes, skipped, rejected, isSample }));
    },
    render(undoneEdit) {
      if (undoneEdit?.grid) grid.showGrid(undoneEdit.grid, undoneEdit.rejected.map(([row]) => row));
      const showsGrid = tab.mode === "grid" && !controller?.labeller.prediction;
      getElement("grid").hidden = !showsGrid;
      getElement("labeller").hidden = showsGrid;
      getElement("sample").hidden = !store.isSampling;
      for (const button of getElement("modes").children) button.ariaPressed = `${button.dataset.mode === tab.mode}`;
      if (showsGrid && grid && !grid.grid) grid.loadGrid();
    },
  };

  addEventListener("pagehide", () => sessionStorage.setItem(location.pathname, JSON.stringify(tab)));

  function applyState(nextState) {
    if (state && nextState.sequenceNumber < state.sequenceNumber) return; // The response arrived out of order.
    for (const id of ["summary", "progress"]) {
      if (nextState[id] !== state?.[id]) getElement(id).innerHTML = nextState[id];
    }
    state = nextState;
    Object.assign(store, { classes: state.classes, labels: new Map([...state.sampleLabels, ...state.labels]) });
    getElement("count").textContent = `${formatCount(state.learntCount, "label")} in the model`;
    getElement("sampled").textContent = state.sampleLabels.length;
    getElement("adapting").hidden = !state.isAdapting;
    getElement("error").hidden = !state.error;
    getElement("error").textContent = state.error;
    getElement("stale").hidden = sectionsVersion === null || sectionsVersion === state.modelVersion;
    renderRecentLabels();
    clearTimeout(pollTimer);
    pollTimer = setTimeout(refreshState, POLL_INTERVAL_MS[state.isAdapting ? "adapting" : "idle"]);
  }

  function createThumbnail(row, path) {
    const className = state.hasImages ? "thumbnail" : "thumbnail placeholder";
    const child = state.hasImages ? createElement("img", { src: `thumbnails/${row}`, alt: "" }) : path;
    const thumbnail = createElement("button", { type: "button", className, title: path }, child);
    thumbnail.dataset.row = row;
    return thumbnail;
  }

  // Existing thumbnails are reused, so that none flickers or loses the focus.
  function renderRecentLabels() {
    const gallery = getElement("recent").querySelector(".gallery");
    const thumbnails = state.recent.map(([row, path]) => gallery.querySelector(`[data-row="${row}"]`) ?? createThumbnail(row, path));
    if (thumbnails.length !== gallery.children.length || thumbnails.some((thumbnail, index) => thumbnail !== gallery.children[index])) {
      gallery.replaceChildren(...thumbnails);
    }
    getElement("recent").hidden = !thumbnails.length;
  }

  function showError(message) {
    Object.assign(getElement("error"), { hidden: false, textContent: message });
    getElement("adapting").hidden = true;
  }

  const reportFailure = (error) => error.hasEnded || showError(error.message);

  function startPage() {
    getElement("modes").querySelector('[data-mode="grid"]').hidden = !state.hasImages;
    controller = startController(store);
    grid = new LabelGrid(store, controller, (query) => fetchJson(`grid?${query}`));
    for (const button of getElement("modes").children) {
      button.onclick = () => {
        tab.mode = button.dataset.mode;
        grid.grid = null;
        button.blur();
        controller.restartQueue();
      };
    }
    const requirement = getElement("requirement");
    requirement.value = state.minAccuracy === null ? "" : +(100 * state.minAccuracy).toFixed(4);
    requirement.onchange = () => {
      const minAccuracy = requirement.value === "" ? null : requirement.valueAsNumber / 100;
      fetchJson("requirement", { minAccuracy }).then(applyState, reportFailure);
    };
    requirement.onkeyup = ({ key }) => key === "Enter" && requirement.blur();
  }

  async function refreshState() {
    try {
      applyState(await fetchJson("state"));
      if (!controller) startPage();
      controller.renderPage();
    } catch (error) {
      reportFailure(error);
    }
  }

  async function loadSections() {
    if (sectionsVersion === state.modelVersion) return;
    sectionsVersion = state.modelVersion;
    getElement("stale").hidden = true;
    getElement("sections").innerHTML = await (await sendRequest("sections")).text();
    controller.renderPage();
  }

  // The sections load when they scroll into view. While they are in view, only "Update" replaces them.
  refreshState().then(() => {
    const updateSections = () => loadSections().catch(reportFailure);
    getElement("stale").querySelector("button").onclick = updateSections;
    const observer = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && updateSections(), { rootMargin: "0px 0px -20% 0px" });
    observer.observe(getElement("sections"));
  });
}
