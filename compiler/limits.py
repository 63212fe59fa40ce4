"""How much a model and its samples may ask for. Each limit is tested before the time or the memory is spent."""

from dataclasses import dataclass, replace

from compiler.errors import LimitExceeded

OPEN = 1 << 29
"""Every size that varies is below this number. It is the bound that proofs assume for a size with no stated maximum."""


@dataclass(frozen=True)
class Limit:
    """A limit of `most` units. `given` raises it by `per_byte` for each byte of the model's weights."""

    name: str
    most: int
    unit: str
    advice: str
    per_byte: int = 0

    def given(self, weights_bytes: int) -> "Limit":
        return replace(self, most=self.most + self.per_byte * weights_bytes, per_byte=0)

    def require(self, found: int, what: str) -> None:
        """Raises if `found` is over the limit. `what` begins the message, as in "The input 'x' has"."""
        if found > self.most:
            raise self.exceeded(f"{what} {found:,} {self.unit}")

    def exceeded(self, fact: str) -> LimitExceeded:
        detail = f"{fact}. The limit `{self.name}` is {self.most:,}. {self.advice}"
        return LimitExceeded(detail, limit=self.name, most=self.most)


@dataclass
class Tally:
    """A running total that is held to a limit."""

    limit: Limit
    total: int = 0

    def add(self, amount: int, what: str) -> None:
        self.total += amount
        self.limit.require(self.total, what)


_NARROW = "Lower the largest sizes in `dims`, `shapes` or `bounds`."
_VERIFY_LESS = 'Narrow the ranges in `dims`, supply smaller samples, or set "verify": false.'
_STORE = "Store the result in the model as a weight, or make it an input."

MODEL_BYTES = Limit("model_bytes", (1 << 31) - 1, "bytes", "Save its weights as external data.")  # Protobuf's own.
NODES = Limit("nodes", 250_000, "nodes", "Split the model, or repeat its parts with a Loop whose state keeps its type.")
NESTING = Limit("nesting", 32, "levels", "Flatten the model's subgraphs, functions and types.")
RANK = Limit("rank", 32, "dimensions", "Merge some of them.")
PORT_RANK = Limit("port_rank", 16, "dimensions", "Reshape it inside the model.")  # KILN_MAX_RANK

# These limits keep every size, stride and offset of a library far from overflowing 64 bits.
TENSOR_BYTES = Limit("tensor_bytes", 1 << 40, "bytes", _NARROW)
VARYING_SIZE = Limit("varying_size", OPEN - 1, "elements", "Lower it.")
TRIPS = Limit("trips", OPEN - 1, "trips", "Give the loop a lower trip count, or a condition that ends it.")

WEIGHT_BYTES = Limit("weight_bytes", 1 << 30, "bytes", "Store the weights dense, and each once.", per_byte=16)
CONSTANT_BYTES = Limit("constant_bytes", 1 << 30, "bytes", _STORE, per_byte=16)
CONSTANT_STEPS = Limit("constant_steps", 1 << 36, "steps", _STORE, per_byte=1024)

SAMPLES = Limit("samples", 10_000, "cases", "Supply fewer.")
SAMPLE_ARRAYS = Limit("sample_arrays", 100_000, "arrays", "Supply fewer.")
TRIAL_INPUT_BYTES = Limit("trial_input_bytes", 1 << 32, "bytes", _VERIFY_LESS)
TRIAL_BYTES = Limit("trial_bytes", 1 << 33, "bytes", _VERIFY_LESS, per_byte=2)
TRIAL_STEPS = Limit("trial_steps", 1 << 44, "steps", _VERIFY_LESS, per_byte=4096)
