"""pFedEx's network in plain torch, under the parameter names that FederatedScope's files use."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        trunk = []
        for inputs, outputs in ((8, 64), (64, 32)):
            trunk += [nn.utils.spectral_norm(nn.Linear(inputs, outputs, bias=False)), nn.ReLU()]
        self.EncNet = nn.ModuleDict({"fc_layer": nn.Sequential(*trunk)})
        self.out = nn.ModuleList(nn.Sequential(nn.Linear(32, size), nn.Softmax(dim=1)) for size in sizes)

    def forward(self, codes):
        hidden = self.EncNet["fc_layer"](codes)
        return [head(hidden) for head in self.out]


def reference_network(state):
    """With the weights in a `PFedExPolicy`'s state."""
    ours = state["network"]
    network = Network([len(total) for total in state["theta_sums"]]).double()
    with torch.no_grad():
        for name, layer in zip(("trunk.0", "trunk.1"), network.EncNet["fc_layer"][::2], strict=True):
            for tensor, part in (
                (layer.weight_orig, "weights"),
                (layer.weight_u, "left"),
                (layer.weight_v, "right"),
            ):
                tensor.copy_(torch.tensor(ours[part][name]))
        for factor, (head, _) in enumerate(network.out):
            head.weight.copy_(torch.tensor(ours["weights"][f"head.{factor}"]))
            head.bias.copy_(torch.tensor(ours["weights"][f"bias.{factor}"]))
    return network
