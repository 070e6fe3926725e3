"""Names for the members of a struct, which C, C++ and their usual headers all leave free."""

import itertools
import re
from collections.abc import Sequence

_RESERVED = frozenset(
    """
    alignas alignof and and_eq asm atomic_cancel atomic_commit atomic_noexcept auto bitand bitor
    bool break case catch char class co_await co_return co_yield compl concept const const_cast
    consteval constexpr constinit continue contract_assert decltype default delete do double
    dynamic_cast else enum explicit export extern false float for fortran friend goto if inline int
    long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    public reflexpr register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch synchronized template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq

    basename complex d_fileno errno h_addr h_errno i386 imaginary linux math_errhandling noreturn
    sched_priority stderr stdin stdout unix
    """.split()  # noqa: SIM905
)
"""Keywords, and then macros."""
_TYPES_AND_POSIX_MACROS = re.compile(r"\w+_t|(sa|si|sigev|s6)_\w+|st_[acm]time")


def field_names(symbols: Sequence[str]) -> dict[str, str]:
    """In lower case, since any name with a capital may be a macro. A safe name stays as it is."""
    fields = {symbol: symbol for symbol in symbols if _safe(symbol) == symbol}
    for symbol in (each for each in symbols if each not in fields):
        numbered = (_safe(f"{symbol}_{number}") for number in itertools.count(2))
        choices = itertools.chain([_safe(symbol)], numbered)
        fields[symbol] = next(each for each in choices if each not in fields.values())
    return {symbol: fields[symbol] for symbol in symbols}


def _safe(text: str) -> str:
    name = "_".join(re.findall(r"[a-z0-9]+", text.lower()))
    name = name if name[:1].isalpha() else f"n{name}"
    return f"{name}_" if name in _RESERVED or _TYPES_AND_POSIX_MACROS.fullmatch(name) else name
