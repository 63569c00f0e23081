"""Text, then cache: the sharer's draft joins the question, and the two are fused."""

from kvmeld.engines.interface import Job
from kvmeld.methods.c2c import fuse_prompt
from kvmeld.methods.t2t import draft_as_text
from kvmeld.methods.turn import Turn


async def t_c2c(turn: Turn) -> Job:
    return await fuse_prompt(turn, await draft_as_text(turn))
