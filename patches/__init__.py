"""The ledger of TVM's defects that harness patches around."""
