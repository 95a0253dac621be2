// The drafters' guesses after one node, and their chances as learnt from similar guesses.
#pragma once

#include "kernels/step/seats.cuh"

namespace specc {

constexpr float kPriorWeight = 2;  // A drafter's own estimate weighs as much as this many guesses.

struct Offer {
  int token, drafter, rank, kind;
  float probability;  // The drafter's own.
  float prior;        // The chance that the target accepts it, before calibration.
};

// One thread fills and reads it.
class Offers {
 public:
  int count;
  Offer each[kRecycling + (1 + kMaxModels) * kGrownChildren];

  __device__ void find(const Seat& seat, const TreeNode& node) {
    count = 0;
    const int width = seat.order.is_fixed ? seat.order.widths[node.depth] : kGrownChildren;
    for (int drafter = 0; width && drafter < kRecycling; ++drafter) {
      const Chain& chain = seat.draft.chains[drafter];
      if (!(node.drafters >> drafter & 1) || node.depth >= chain.length) continue;
      // Each matched token adds a third to the odds that a match goes on.
      const float odds = drafter == kGrammar ? 99 : (chain.matched + node.depth) / 3.f;
      const float chance = __fdividef(odds, 1 + odds);
      each[count++] = {chain.tokens[node.depth], drafter, 0, 0, chance, chance};
    }
    // In a fixed tree, each drafter goes on only from its own nodes.
    if ((seat.order.is_fixed ? node.drafters : seat.order.drafters) >> kRecycling & 1) {
      const Recycled& known = seat.recycled(node.token);
      if (known.token == node.token && known.owner == seat.sequence.owner) {
        add(known, kRecycling, width);
      }
    }
    for (int model = 0; model < kMaxModels; ++model) {
      const int place = node.places[model];
      if (place >= 0) add(seat.draft.grown[model][place], kFirstModel + model, width);
    }
    for (int i = 0; i < count; ++i) classify(each[i], seat.sequence.calibration);
  }

  __device__ float chance(const Step& step, int index) const {
    const Rate& rate = rates_of(step)[each[index].kind];
    return each[index].prior *
           __fdividef(kPriorWeight + rate.accepted, kPriorWeight + rate.expected);
  }

 private:
  __device__ void add(const Guesses& guesses, int drafter, int width) {
    for (int rank = 0; rank < min(width, kGrownChildren); ++rank) {
      const float own = guesses.probabilities[rank];
      if (rank && !(own > 0)) break;
      // About a third of a recycled probability holds in another context. A model's first guess is
      // right more often than it says.
      const float prior = drafter == kRecycling ? 0.3f * own : rank ? own : 0.1f + 0.9f * own;
      each[count++] = {guesses.tokens[rank], drafter, rank, 0, own, prior};
    }
  }

  __device__ void classify(Offer& offer, int calibration) const {
    int company = kAlone;
    for (int i = 0; i < count && company != kEchoed; ++i) {
      if (each[i].drafter == offer.drafter || each[i].rank) continue;
      if (each[i].token == offer.token) {
        company = kEchoed;
      } else if (each[i].drafter >= kFirstModel && offer.drafter != kGrammar) {
        company = kContradicted;
      }
    }
    const int band = clamp(static_cast<int>(offer.prior * kBands), 0, kBands - 1);
    const int source = (calibration * kDrafters + offer.drafter) * 2 + !offer.rank;
    offer.kind = (source * kBands + band) * kCompanies + company;
    if (company == kContradicted) offer.prior *= offer.drafter >= kFirstModel ? 0.6f : 0.2f;
  }
};

}  // namespace specc
