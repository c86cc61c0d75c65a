# Set the repository's variable IMAGE to where the image goes, in GitHub's container registry.
name: release

on:
  push:
    tags: ["v*"]
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  advisories:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: EmbarkStudios/cargo-deny-action@v2
        with: {command: check advisories}

  build:
    if: github.ref_type == 'tag'
    needs: advisories
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
      - name: Build and try the release
        env:
          LEASEGATE_IMAGE: ${{ vars.IMAGE }}
        run: |
          test "v$(cargo pkgid | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
          sudo env "PATH=$PATH" "LEASEGATE_IMAGE=${LEASEGATE_IMAGE:?set the variable IMAGE}" deploy/release
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: target/dist}

  # Apart from the build, so that no dependency's code runs with these rights.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      id-token: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/download-artifact@v4
        with: {name: dist, path: dist}
      - uses: sigstore/cosign-installer@v3
      - name: Push and sign the image
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          version=${GITHUB_REF_NAME#v}
          skopeo copy --all --digestfile digest "oci-archive:dist/leasegate-$version.oci.tar" "docker://$IMAGE:$version"
          cosign sign --yes --recursive "$IMAGE@$(cat digest)"
      - name: Sign the checksums and publish the files
        run: |
          cosign sign-blob --yes --bundle dist/SHA256SUMS.bundle dist/SHA256SUMS
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
