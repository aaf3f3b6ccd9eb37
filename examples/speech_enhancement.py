"""A speech-enhancement style denoiser: a stack of small `torch.nn.GRU`s, sped up by one added line."""

import torch
from torch import Tensor, nn

import fused_ntm

FFT_SIZE, SAMPLE_COUNT, HIDDEN_SIZE = 128, 8000, 48


class Denoiser(nn.Module):
    """Predicts a gain for each bin of a magnitude spectrogram [B, T, bins]."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(FFT_SIZE // 2 + 1, HIDDEN_SIZE)
        self.grus = nn.ModuleList(nn.GRU(HIDDEN_SIZE, HIDDEN_SIZE, batch_first=True) for _ in range(3))
        self.decoder = nn.Linear(HIDDEN_SIZE, FFT_SIZE // 2 + 1)

    def forward(self, magnitudes: Tensor) -> Tensor:
        hidden = self.encoder(magnitudes.log1p())
        for gru in self.grus:
            hidden = hidden + gru(hidden)[0]
        return magnitudes * self.decoder(hidden).sigmoid()


def make_spectrograms(batch_size: int) -> tuple[Tensor, Tensor]:
    """Noisy and clean magnitudes of synthetic vowels: three harmonics of a random pitch."""
    phases = torch.empty(batch_size, 1).uniform_(0.2, 0.6) * torch.arange(SAMPLE_COUNT)
    clean = phases.sin() + (2 * phases).sin() / 2 + (3 * phases).sin() / 3
    waveforms = torch.cat([clean + torch.randn_like(clean), clean])
    spectra = torch.stft(waveforms, FFT_SIZE, 64, window=torch.hann_window(FFT_SIZE), return_complex=True)
    return spectra.abs().transpose(1, 2).split(batch_size)


def train_denoiser(step_count: int) -> float:
    """Returns the reduction of the error on new signals, in decibels."""
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(step_count):
        noisy, clean = make_spectrograms(8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(noisy), clean).backward()
        optimizer.step()
    noisy, clean = make_spectrograms(32)
    with torch.inference_mode():
        return 20 * ((noisy - clean).norm() / (model(noisy) - clean).norm()).log10().item()


def main() -> None:
    torch.manual_seed(0)
    with fused_ntm.patch_torch():  # the only change to a plain PyTorch program
        print(f"error reduced by {train_denoiser(60):.0f} dB")


if __name__ == "__main__":
    main()
