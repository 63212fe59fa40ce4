// One attempt at a request. It uses XMLHttpRequest, since fetch cannot tell how far an upload is.

const SILENT_SECONDS = 8;

// The service says nothing while it hashes and stores an upload. It is given time to do so at this rate.
const STORED_BYTES_PER_SECOND = 5e6;

/**
 * Gives the answer's `status` and `response`. The status is 0 if there was none, and `isHung` then says whether the
 * attempt was given up after `patience` seconds of silence. `onSilence` is told when a silence begins and ends.
 *
 * The `signal` does not stop a POST that has been sent in full, so that the caller learns of the job that it makes.
 */
export function exchange(method, url, { headers, body, signal, onProgress, onSilence, patience }) {
  signal?.throwIfAborted();
  const xhr = new XMLHttpRequest();
  const isForm = body instanceof FormData;
  let [timer, isSilent, canStop] = [null, false, method !== "POST" || isForm];
  const stop = () => canStop && xhr.abort();

  return new Promise((resolve, reject) => {
    function expectNews(extraSeconds = 0) {
      clearTimeout(timer);
      if (isSilent || xhr.status === 200) onSilence((isSilent = false));
      timer = setTimeout(beginSilence, 1000 * (SILENT_SECONDS + extraSeconds));
    }

    function beginSilence() {
      onSilence((isSilent = true));
      timer = setTimeout(() => {
        resolve({ status: 0, isHung: true });
        xhr.abort();
      }, 1000 * patience);
    }

    xhr.open(method, url);
    xhr.responseType = "blob";
    for (const [name, value] of Object.entries(headers)) xhr.setRequestHeader(name, value);
    if (body && !isForm) xhr.setRequestHeader("Content-Type", "application/json");
    xhr.onprogress = xhr.upload.onprogress = ({ target, loaded, total }) => {
      expectNews();
      if (target === (body ? xhr.upload : xhr)) onProgress?.(loaded / (total || 1));
    };
    xhr.upload.onload = ({ total }) => {
      canStop = false;
      expectNews(total / STORED_BYTES_PER_SECOND);
    };
    xhr.onload = xhr.onerror = () => resolve(xhr);
    xhr.onabort = () => reject(signal?.reason ?? new DOMException("The request was stopped.", "AbortError"));
    signal?.addEventListener("abort", stop);
    xhr.send(body && !isForm ? JSON.stringify(body) : body);
    expectNews();
  }).finally(() => {
    clearTimeout(timer);
    signal?.removeEventListener("abort", stop);
  });
}
