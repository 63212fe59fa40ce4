// Finds a kernel's generated code. In the files under src/, each kernel begins with a comment that names its first use.

const HEADING = /^(?=\/\* First used for )/m;
const COMMENTS = /\/\*.*?\*\//gs;

/** Returns an async function that finds a kernel's `{file, text}` in each file. `read` fetches a file's text. */
export function codeFinder(files, read) {
  const wanted = files.filter((file) => /^src\/(?!runtime\/).*\.(c|cl|cu)$/.test(file));
  const sectionsOf = async (file) =>
    (await read(file)).split(HEADING).slice(1).map((text) => ({ file, text: text.trimEnd() }));
  let sections = null;
  return async (kernel) => {
    sections ??= (await Promise.all(wanted.map(sectionsOf))).flat();
    return sections.filter(({ text }) => text.replace(COMMENTS, "").includes(`${kernel.name}(`));
  };
}

/** The text in pieces, of which every second one is a comment. */
export function withComments(text) {
  return text.split(new RegExp(`(${COMMENTS.source})`, "s"));
}
