"""A vLLM worker that behaves as if its decode steps were replayed from a graph without the hook."""

from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvmeld.engines.vllm.connector import WorkerExtension


class DecodesWithoutTheHook(WorkerExtension):
    def kvmeld_attach(self, *arguments):
        handle = super().kvmeld_attach(*arguments)
        hook = get_kv_transfer_group().hook
        begin = hook.begin
        hook.begin = lambda rows: begin([row for row in rows if len(row.slots) > 1])
        return handle
