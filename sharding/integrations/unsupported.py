"""Other libraries' modules that hold tables or rows, and that `shard` cannot spread over ranks."""

from collections.abc import Collection

from torch import nn

from shardwright.errors import ShardwrightError

_ASSIGNS_ROWS = (
    "assigns rows to keys from the batches that it sees, so the ranks would give one key different "
    "rows. Use a DynamicTableConfig in Shardwright's EmbeddingBagCollection."
)
_UPDATES_ITSELF = (
    "updates its tables during backward, so each rank would train a copy of its own. Use an "
    "EmbeddingBagCollection or nn.EmbeddingBag, and give shard() the optimizer."
)
_STORES_ROWS = (
    "stores the rows that its own rank writes, so the ranks would read different values. Shard it "
    "with TorchRec, and add it to the model after shard()."
)
_QUANTISED = (
    "holds quantised tables, which cannot be sharded. Shard the model before it is quantised, or "
    "name this module in exclude= to keep it whole on every rank."
)

# By the full name of a base class, so that none of these libraries has to be imported.
REASONS = {
    "torchrec.modules.mc_embedding_modules.BaseManagedCollisionEmbeddingCollection": _ASSIGNS_ROWS,
    "torchrec.modules.mc_modules.ManagedCollisionModule": _ASSIGNS_ROWS,
    "torchrec.modules.itep_modules.GenericITEPModule": _ASSIGNS_ROWS,
    "torchrec.modules.fused_embedding_modules.FusedEmbeddingBagCollection": _UPDATES_ITSELF,
    "torchrec.modules.fused_embedding_modules.FusedEmbeddingCollection": _UPDATES_ITSELF,
    "fbgemm_gpu.split_table_batched_embeddings_ops_training."
    "SplitTableBatchedEmbeddingBagsCodegen": _UPDATES_ITSELF,
    "fbgemm_gpu.tbe.ssd.training.SSDTableBatchedEmbeddingBags": _UPDATES_ITSELF,
    "torchrec.modules.object_pool.ObjectPool": _STORES_ROWS,
    "torch.ao.nn.quantized.modules.embedding_ops.Embedding": _QUANTISED,
    "torchrec.quant.embedding_modules.EmbeddingBagCollection": _QUANTISED,
    "torchrec.quant.embedding_modules.EmbeddingCollection": _QUANTISED,
    "fbgemm_gpu.split_table_batched_embeddings_ops_inference."
    "IntNBitTableBatchedEmbeddingBagsCodegen": _QUANTISED,
    "fbgemm_gpu.tbe.ssd.inference.SSDIntNBitTableBatchedEmbeddingBags": _QUANTISED,
}


def refuse_unsupported(model: nn.Module, world_size: int, excluded: Collection[nn.Module]) -> None:
    """Raise if `model` holds one of these modules. A single rank runs them as they are."""
    if world_size == 1:
        return
    for path, module in model.named_modules():
        for base in type(module).__mro__:
            reason = REASONS.get(f"{base.__module__}.{base.__qualname__}")
            if reason and not (reason is _QUANTISED and module in excluded):
                raise ShardwrightError(
                    f"cannot shard '{path or 'the model'}' over {world_size} ranks: "
                    f"{type(module).__name__} {reason}"
                )
