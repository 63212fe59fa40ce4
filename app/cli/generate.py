"""`kiln generate`."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.bundles import Threads, checked_manifest, load_here
from app.cli.folders import Folder
from app.cli.output import note, reporting_errors
from app.cli.secrets import shed_secrets
from compiler.extras import how_to_add
from workers.errors import InvalidRequest

if TYPE_CHECKING:
    from app.cli.chat import Chat


def generate(
    context: typer.Context,
    folder: Folder,
    tokenizer: Annotated[Path, typer.Option(metavar="FILE|FOLDER", help="A tokenizer.json, or the folder with it.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What the user says.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system's message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[int, typer.Option(min=0, metavar="N", help="0 keeps all tokens.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1)] = 1,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N")] = None,
    threads: Threads = None,
) -> None:
    """Stream text from a bundle that was compiled with --generate."""
    shed_secrets(context)
    with reporting_errors(False):
        if (manifest := checked_manifest(folder)).generate is None:
            raise InvalidRequest(f"The bundle {str(folder)!r} cannot generate. Compile its model with --generate.")
        chat, times = _chat(tokenizer), list[float]()
        ids = chat.encode(prompt, system, is_raw=raw)
        with load_here(folder, manifest, threads) as model:
            try:
                tokens = model.generate(ids, max_new_tokens, chat.end_tokens(), temperature, top_k, top_p, seed)
                for text in chat.decode(_timed(tokens, times)):
                    print(text, end="", flush=True)
            except (ValueError, RuntimeError) as error:
                raise InvalidRequest(str(error)) from None
            finally:
                print(end="\n" * bool(times), flush=True)
    speeds = [f"{len(ids)} tokens of prompt at {len(ids) / seconds:.0f} a second" for seconds in times[:1]]
    speeds += [f"{len(times)} new tokens at {(len(times) - 1) / sum(times[1:]):.1f} a second"] if times[1:] else []
    note(f"{', and '.join(speeds) or 'The model gave no token'}.")


def _chat(tokenizer: Path) -> "Chat":
    try:
        from app.cli.chat import Chat
    except ModuleNotFoundError as error:
        raise InvalidRequest(f"This needs the package {error.name}. {how_to_add('generate')}") from None
    return Chat(tokenizer)


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    """Notes the seconds that each token took. The first one's are those of the prompt."""
    start = time.perf_counter()
    for token in tokens:
        times.append(time.perf_counter() - start)
        yield token
        start = time.perf_counter()
