//! The older encodings of keys and certificates, which rcgen does not write.

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{self, EcdsaKeyPair};
use leasegate::mock::{Authority, pem};
use rcgen::{KeyPair, SigningKey};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const SEQUENCE: u8 = 0x30;

pub fn pkcs1(key: &KeyPair) -> String {
    let pkcs8 = children(key.serialized_der());
    pem("RSA PRIVATE KEY", contents(pkcs8[2]))
}

pub fn sec1(key: &KeyPair) -> String {
    let curves = [
        &signature::ECDSA_P256_SHA256_ASN1_SIGNING,
        &signature::ECDSA_P384_SHA384_ASN1_SIGNING,
        &signature::ECDSA_P521_SHA512_ASN1_SIGNING,
    ];
    let pair = curves.into_iter().find_map(|curve| EcdsaKeyPair::from_pkcs8(curve, key.serialized_der()).ok()).unwrap();
    pem("EC PRIVATE KEY", pair.private_key().as_der().unwrap().as_ref())
}

/// The block that `openssl ecparam -genkey` puts before the key.
pub fn ec_parameters(key: &KeyPair) -> String {
    let algorithm = children(key.serialized_der())[1];
    pem("EC PARAMETERS", children(algorithm)[1])
}

/// `certificate` as X.509 v1: with no version and no extensions, and signed again.
pub fn version_1(certificate: &str, issuer: &Authority) -> String {
    let der = CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap();
    let parts = children(&der);
    let signed = wrap(SEQUENCE, &children(parts[0])[1..7].concat());
    let signature = wrap(0x03, &[&[0], issuer.key().sign(&signed).unwrap().as_slice()].concat());
    let der = wrap(SEQUENCE, &[&signed, parts[1], &signature].concat());
    assert_eq!(x509_parser::parse_x509_certificate(&der).unwrap().1.version().0, 0);
    pem("CERTIFICATE", &der)
}

/// The DER elements nested in `element`.
fn children(element: &[u8]) -> Vec<&[u8]> {
    let mut rest = contents(element);
    let mut found = Vec::new();
    while !rest.is_empty() {
        let (header, length) = header_and_length(rest);
        found.push(rest.split_off(..header + length).unwrap());
    }
    found
}

fn contents(element: &[u8]) -> &[u8] {
    let (header, length) = header_and_length(element);
    &element[header..header + length]
}

fn header_and_length(element: &[u8]) -> (usize, usize) {
    match usize::from(element[1]) {
        short @ ..0x80 => (2, short),
        long => {
            let header = 2 + long - 0x80;
            (header, element[2..header].iter().fold(0, |length, byte| length << 8 | usize::from(*byte)))
        }
    }
}

/// A DER element with this tag.
fn wrap(tag: u8, contents: &[u8]) -> Vec<u8> {
    let header = match u16::try_from(contents.len()).unwrap().to_be_bytes() {
        [0, short @ ..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, contents].concat()
}
