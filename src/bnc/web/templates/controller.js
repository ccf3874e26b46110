// Binds the page to a label store, which report.js and review.js each implement:
//   classes                the class names
//   labels                 a Map from row to label
//   queue                  the predictions to show next
//   history                the undo stack of edits
//   getPrediction(row)     { row, path, topClasses, trueLabel }, or a promise of it
//   loadImage(row)         an image element, or null
//   applyEdit(edit)        throws or rejects if nothing was saved, with `isStale` set if it was refused
//   render(undoneEdit)     optional: draws the store's own part of the page
// An edit is { changes: [{ row, label, replaces }], skipped: [[row, flag]], rejected: [[row, flag]] }.
function startController(store) {
  const dialog = getElement("viewer");
  const labeller = new LabelPanel(getElement("labeller"), store, (change) => saveAndAdvance({ changes: [change] }));
  const viewer = new LabelPanel(dialog, store, (change) => labelInViewer(change));
  let prefetched = [];
  let viewerItems = []; // The { row, opener } that the viewer steps through.
  let viewerIndex = 0;
  let isBusy = false;

  // Drops an action while another is pending, so that a key press never labels an image not yet shown.
  async function runExclusively(panel, action) {
    if (isBusy) return;
    isBusy = true;
    try {
      await action();
    } catch (error) {
      if (error.isStale) panel.showCurrentLabels();
      panel.showMessage(error.message, true);
    } finally {
      isBusy = false;
      renderPage();
    }
  }

  async function saveEdit(edit) {
    await store.applyEdit(edit);
    store.history.push(edit);
  }

  const saveAndAdvance = (edit) =>
    runExclusively(labeller, async () => {
      await saveEdit({ ...edit, isSample: store.isSampling });
      const isPending = ({ row }) => !store.labels.has(row);
      labeller.showPrediction(prefetched.find(isPending) ?? store.queue[0] ?? null);
      const [change] = edit.changes;
      labeller.showMessage(!change ? "Skipped." : change.label === null ? "Answer removed." : `Last answer: ${change.label}`);
    });

  // The viewer stays open, so that the arrow keys continue from the same image.
  const labelInViewer = (change) =>
    runExclusively(viewer, async () => {
      await saveEdit({ changes: [change], isFromViewer: true });
      if (change.row === labeller.prediction?.row) labeller.showPrediction(store.queue[0] ?? null);
      viewer.showPrediction(viewer.prediction);
      viewer.showMessage(change.label === null ? "Answer removed." : `Saved as ${change.label}.`);
    });

  const undoEdit = (panel) =>
    runExclusively(panel, async () => {
      const edit = store.history.at(-1);
      const changes = edit.changes.map(({ row, label, replaces }) => ({ row, label: replaces, replaces: label }));
      const [skipped, rejected] = [edit.skipped, edit.rejected].map((pairs = []) => pairs.map(([row]) => [row, false]));
      try {
        await store.applyEdit({ changes, skipped, rejected, isSample: edit.isSample });
      } catch (error) {
        if (error.isStale) store.history.pop();
        throw error;
      }
      store.history.pop();
      prefetched = [];
      // An image that was chosen by hand must not join the random sample.
      const showsImage = !edit.grid && !(edit.isFromViewer && store.isSampling);
      if (showsImage) labeller.showPrediction(await store.getPrediction(changes[0]?.row ?? skipped[0][0]));
      if (edit.grid) labeller.showPrediction(null);
      store.render?.(edit);
      labeller.showMessage("Undone.");
    });

  // The next prediction stays next when the queue changes, because its image is already loaded.
  function prefetchImages() {
    const isPending = ({ row }) => row !== labeller.prediction?.row && !store.labels.has(row);
    const next = prefetched.find(isPending);
    const others = store.queue.filter((prediction) => isPending(prediction) && prediction.row !== next?.row);
    prefetched = [next, ...others].filter(Boolean).slice(0, 2);
    for (const { row } of prefetched) store.loadImage(row);
  }

  function renderPage() {
    if (!labeller.prediction && !isBusy) labeller.showPrediction(store.queue[0] ?? null);
    prefetchImages();
    for (const button of document.querySelectorAll('[data-action="undo"]')) button.disabled = !store.history.length;
    labeller.getButton("skip").disabled = !labeller.prediction;
    for (const thumbnail of document.querySelectorAll(".thumbnail")) {
      const label = store.labels.get(Number(thumbnail.dataset.row));
      if (label === undefined) delete thumbnail.dataset.label;
      else thumbnail.dataset.label = label;
      thumbnail.ariaLabel = label === undefined ? thumbnail.title : `${thumbnail.title}, answered ${label}`;
    }
    if (!isBusy) store.render?.();
  }

  function restartQueue() {
    prefetched = [];
    labeller.showPrediction(null);
    labeller.showMessage("");
    renderPage();
  }

  const openViewer = (items, index) =>
    runExclusively(dialog.open ? viewer : labeller, async () => {
      const prediction = await store.getPrediction(items[index].row);
      const { trueLabel } = prediction;
      [viewerItems, viewerIndex] = [items, index];
      viewer.showPrediction(prediction);
      viewer.showMessage(trueLabel ? `The model is wrong: this is labelled ${trueLabel}.` : "", Boolean(trueLabel));
      viewer.getButton("previous").disabled = index === 0;
      viewer.getButton("next").disabled = index === items.length - 1;
      const { title } = items[index].opener.dataset;
      getElement("position").textContent = `${index + 1} of ${items.length}${title ? `: ${title}` : ""}`;
      if (!dialog.open) dialog.showModal();
      viewer.root.focus({ preventScroll: true });
    });

  function openGallery(thumbnail) {
    const thumbnails = [...thumbnail.closest("section").querySelectorAll(".thumbnail")];
    openViewer(thumbnails.map((opener) => ({ row: Number(opener.dataset.row), opener })), thumbnails.indexOf(thumbnail));
  }

  const openRows = (opener) => openViewer(JSON.parse(opener.dataset.rows).map((row) => ({ row, opener })), 0);

  async function copyText(button) {
    const source = button.previousElementSibling;
    getSelection().selectAllChildren(source);
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }

  // The second click of a double click would land on whatever the first one brought up. A double tap has no `detail`.
  let lastClick = null;
  function ignoreRepeatedClick(event) {
    if (!event.isTrusted || !event.detail) return; // It came from the keyboard.
    const isNearLast = lastClick && Math.hypot(event.clientX - lastClick.clientX, event.clientY - lastClick.clientY) < 24;
    const isDoubleTap = event.pointerType === "touch" && isNearLast && event.timeStamp - lastClick.timeStamp < 350;
    lastClick = event;
    const isNavigation = event.target.closest('[data-action="previous"], [data-action="next"], a, summary, input');
    if ((event.detail > 1 || isDoubleTap) && !isNavigation) event.stopPropagation();
  }

  labeller.getButton("undo").onclick = () => undoEdit(labeller);
  labeller.getButton("skip").onclick = () => saveAndAdvance({ changes: [], skipped: [[labeller.prediction.row, true]] });
  viewer.getButton("previous").onclick = () => openViewer(viewerItems, viewerIndex - 1);
  viewer.getButton("next").onclick = () => openViewer(viewerItems, viewerIndex + 1);
  viewer.getButton("close").onclick = () => dialog.close();
  dialog.addEventListener("close", () => viewerItems[viewerIndex].opener.focus());
  addEventListener("click", ignoreRepeatedClick, { capture: true });
  addEventListener("click", ({ target }) => {
    if (target.closest(".thumbnail")) openGallery(target.closest(".thumbnail"));
    else if (target.closest("[data-rows]")) openRows(target.closest("[data-rows]"));
    else if (target.matches("[data-copy]")) copyText(target);
  });
  addEventListener("keydown", (event) => {
    if (dialog.open) viewer.handleKey(event, "previous", "next");
    else if (event.target === labeller.search || (isInView(labeller.preview) && !event.target.matches("input, select"))) {
      labeller.handleKey(event, "undo", "skip");
    }
  });
  renderPage();
  return { renderPage, restartQueue, runExclusively, saveEdit, undoEdit, labeller };
}
